#include "runtime/executor.hpp"

#include "core/scope_exit.hpp"
#include "foveal/ops.hpp"

namespace foveal::engine {
namespace {

/// One page of a layer's array, as words of four bytes.
Tensor words_of_page(const Array& array, int64_t pages, int64_t page) {
  Tensor words = array;
  const int64_t count = count_elements(array) / pages * size_of(array.dtype) / 4;
  words.dtype = DType::kFloat32;
  words.strides[0] = words.rank = 1;
  return slice(words, 0, Range{0, count}.shift(page * count));
}

}  // namespace

Executor::Executor(const ModelSpec& model, const Placement& placement, const MemoryPlan* memory,
                   const OnPlaced& on_placed)
    : model_(model), placement_(placement), dry_(memory == nullptr) {
  Placer placer(placement_, memory, groups_, on_placed);
  embedding_ = placer.embedding(model.embedding);
  int64_t operations_before_tail = 0;
  for (const auto& block : model.blocks) {
    layers_.push_back(placer.place(*block));
    tail_attends_ |= block->reach() == Block::Reach::kReadsCache;
    if (block->reach() != Block::Reach::kWritesCache) continue;
    tail_ = std::ssize(layers_);
    operations_before_tail = placer.footprint.layer_operations;
  }
  if (model.collapse) collapse_ = placer.place(*model.collapse);
  final_norm_ = placer.place(model.final_norm);
  head_ = model.head ? placer.vocabulary_parallel(*model.head) : embedding_;
  if (model.draft_head) draft_head_.emplace(model, *model.draft_head, placer, embedding_, head_);

  footprint_ = placer.footprint;
  footprint_.head_bytes = head_->bytes;
  footprint_.dense_bytes += head_->bytes;
  footprint_.tail_operations = footprint_.layer_operations - operations_before_tail;
  pool_arrays_ = placer.pool_arrays;
  ids_ = placer.allocate(DType::kInt64, {Batch::kMaxTokens});
  embeddings_ = placer.allocate(DType::kFloat32, {Batch::kMaxTokens, model.image_width()});
  output_rows_ = placer.allocate(DType::kInt64, {Batch::kMaxOutputs});
  hidden_ = placer.allocate(DType::kFloat32, {Batch::kMaxOutputs, model.width()});
  logits_ = placer.allocate(DType::kFloat32, {Batch::kMaxOutputs, model.vocabulary()});
  footprint_.input_output_bytes =
      4 * (count_elements(embeddings_) + count_elements(hidden_) + count_elements(logits_));
  if (dry_) return;
  footprint_.activation_bytes = memory->activation_bytes;
  arena_ = ActivationArena(placer.allocate(DType::kFloat32, {memory->activation_bytes / 4}));
  for (size_t pool = 0; pool < pool_arrays_.size(); ++pool) {
    footprint_.pools[pool].size = memory->pages[pool];
  }
}

Footprint Executor::dry_run(const ModelSpec& model, const Placement& placement) {
  Executor executor(model, placement, nullptr, {});
  // A decode token beside a prompt chunk takes every path through a block.
  const std::vector<PageList> pages(executor.footprint_.pools.size(), {{0}});
  const std::vector<int64_t> ids(kPageSize);
  Batch batch;
  batch.add(std::span(ids).first(1), 0, pages, 1);
  batch.add(ids, 0, pages, 1);
  batch.previous.resize(2 * model.width());
  executor.run(batch);
  if (model.draft_head) {
    batch.clear();
    batch.add(std::span(ids).first(1), 1, pages, 1);
    batch.for_draft_head = true;
    executor.run(batch);
  }
  executor.footprint_.activation_bytes = 4 * executor.arena_.peak_floats();
  return executor.footprint_;
}

Executor::Outputs Executor::run(const Batch& batch, Profile* profile) {
  require(batch.size() <= Batch::kMaxTokens && batch.outputs() <= Batch::kMaxOutputs,
          "a batch has at most ", Batch::kMaxTokens, " tokens and ", Batch::kMaxOutputs,
          " outputs");
  Forward forward{placement_, arena_, profile, dry_, &batch};
  ModelBackend& backend = placement_.backend;
  arena_.clear();
  if (!dry_) backend.begin_step();
  const ScopeExit ending([&] { dry_ ? void() : backend.end_step(); });
  groups_.prepare(forward);
  indices_.clear();
  for (const Batch::Token& token : batch.tokens) indices_.push_back(token.id);
  for (const Range rows : batch.embedded) {
    if (const auto id = model_.images.token_id)
      std::fill_n(&indices_[rows.begin], rows.size(), *id);
  }
  forward.ids = forward.upload(indices_, ids_);
  if (draft_head_ && batch.for_draft_head) {
    return read_outputs(forward, draft_head_->run(forward, slice(hidden_, 0, {0, batch.size()})),
                        *draft_head_->head());
  }
  const Tensor residual = embed(forward);
  const bool feeds_draft_head =
      model_.draft_head && model_.draft_head->has_cache && !batch.previous.empty();

  const int64_t count = std::ssize(layers_);
  const bool all_stay = batch.outputs() == batch.size() || feeds_draft_head;
  const Range tail{all_stay ? count : tail_, count};
  run_layers(forward, {0, tail.begin}, residual);
  if (draft_head_ && feeds_draft_head) draft_head_->store(forward, residual, final_norm_);
  if (batch.outputs() == batch.size()) return finish(forward, residual);

  // The tail plans anew, into memory that the queued ops still read.
  const bool plans_again = tail_attends_ && !tail.empty();
  if (!dry_ && (plans_again || batch.outputs() == 0)) {
    backend.read(slice(logits_, 0, {}));
    if (batch.outputs() == 0) return {};
    backend.end_step();
    backend.begin_step();
  }
  const Tensor rows = select_outputs(forward);
  forward.batch = &output_batch_;
  forward.rows = &rows;
  if (plans_again) groups_.prepare(forward);
  const Tensor selected = arena_.keep(output_batch_.size(), residual.shape[1]);
  forward.norm_gate_add({.x = residual, .rows = &rows}, selected);
  run_layers(forward, tail, selected);
  return finish(forward, selected);
}

Tensor Executor::embed(Forward& forward) {
  const Batch& batch = *forward.batch;
  const int64_t width = model_.width();
  const Tensor residual = arena_.keep(batch.size(), model_.streams * width);
  const Tensor first = model_.streams == 1 ? residual : forward.take(width);
  forward.embed(*embedding_, model_.embedding_scale, first);
  forward.image_embeddings = forward.upload(batch.embeddings, embeddings_);
  forward.embed_images(0, first, false);
  if (model_.streams > 1) {
    forward.norm_gate_add({for_each_head(first, model_.streams)},
                          heads_of(residual, model_.streams, width));
  }
  return residual;
}

void Executor::run_layers(Forward& forward, Range layers, const Tensor& residual) {
  for (const Layer& layer : std::span(layers_).subspan(layers.begin, layers.size())) {
    layer(forward, residual, residual, true);
    arena_.release();
  }
}

/// Makes a batch of the outputs alone, and gives their rows in the whole one.
Tensor Executor::select_outputs(const Forward& forward) {
  output_batch_.clear();
  output_batch_.wants_hidden = forward.batch->wants_hidden;
  output_batch_.vocabulary = forward.batch->vocabulary;
  indices_.clear();
  for (const auto& [rows, cached, outputs, pages, trunk, earlier] : forward.batch->sequences) {
    if (outputs == 0) continue;
    output_batch_.sequences.push_back({Range{0, outputs}.shift(output_batch_.size()),
                                       cached + rows.size() - outputs, outputs, pages});
    for (int64_t row = rows.end - outputs; row < rows.end; ++row) {
      output_batch_.tokens.push_back(forward.batch->tokens[indices_.emplace_back(row)]);
    }
  }
  return forward.upload(indices_, output_rows_);
}

Executor::Outputs Executor::finish(Forward& forward, const Tensor& streams) {
  const Tensor residual = collapse_ ? forward.take(model_.width()) : streams;
  if (collapse_) collapse_(forward, streams, residual, false);
  const Tensor hidden = slice(hidden_, 0, {0, residual.shape[0]});
  forward.norm_gate_add({residual, &final_norm_}, hidden);
  return read_outputs(forward, hidden, *head_);
}

Executor::Outputs Executor::read_outputs(const Forward& forward, const Tensor& normed,
                                         const PlacedLinear& head) {
  const Tensor hidden = slice(hidden_, 0, {0, normed.shape[0]});
  Tensor logits = slice(logits_, 0, {0, normed.shape[0]});
  const Rank rank = placement_.rank();
  if (const int64_t wanted = round_up(forward.batch->vocabulary, 64);
      wanted > 0 && rank.count == 1 && head.adapters.empty()) {
    logits.shape[1] = logits.strides[0] = std::min(wanted, logits.shape[1]);
  }
  forward.project("logits", normed, {}, head, slice(logits, 1, rank.part_of(logits.shape[1])),
                  false);
  if (rank.count > 1) {
    forward.run({"all-gather"}, [&](ModelBackend&) { placement_.cluster->all_gather(logits); });
  }
  if (dry_) return {};

  hidden_on_host_.clear();
  if (forward.batch->wants_hidden) {  // a copy, since the next read may overwrite it
    std::ranges::copy(placement_.backend.read(hidden), std::back_inserter(hidden_on_host_));
  }
  const std::span<float> values = placement_.backend.read(logits);
  if (model_.logit_cap != 0 && rank.leads() && !forward.batch->for_draft_head) {
    const Tensor on_host(values.data(), DType::kFloat32, {std::ssize(values)});
    softcap(on_host, model_.logit_cap, on_host);
  }
  return {values, hidden_on_host_};
}

std::vector<float> Executor::export_page(size_t pool, int64_t page) {
  std::vector<float> contents;
  contents.reserve(footprint_.pools[pool].page_bytes / 4);
  for (const Array& array : pool_arrays_[pool]) {
    const Tensor words = words_of_page(array, footprint_.pools[pool].size, page);
    const std::span<float> own = placement_.backend.read(words);
    contents.insert(contents.end(), own.begin(), own.end());
  }
  return contents;
}

void Executor::import_page(size_t pool, int64_t page, std::span<const float> contents) {
  const int64_t bytes = footprint_.pools[pool].page_bytes;
  require(4 * std::ssize(contents) == bytes, "a page of this pool has ", bytes, " bytes");
  for (const Array& array : pool_arrays_[pool]) {
    const Tensor words = words_of_page(array, footprint_.pools[pool].size, page);
    placement_.backend.write({contents.data(), DType::kFloat32, {words.shape[0]}}, words);
    contents = contents.subspan(words.shape[0]);
  }
}

}  // namespace foveal::engine
