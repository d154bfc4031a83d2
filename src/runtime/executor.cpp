#include "runtime/executor.hpp"

#include "foveal/ops.hpp"
#include "runtime/offload.hpp"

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
    : model_(model), main_(placement), dry_(memory == nullptr) {
  Placer placer(placement_, memory, main_.groups, on_placed);
  std::optional<Placer> host;
  if (ModelBackend* backend = placement.offload.host) {
    Side& side = host_.emplace(Placement{*backend, nullptr, placement.kv_dtype, placement.ring,
                                         placement.context, placement.deterministic});
    host.emplace(placer, side.placement, side.groups);
    allocate(side, *host, dry_ ? 0 : memory->host_activation_bytes);
  }
  place_weights(placer, host ? &*host : nullptr);
  allocate(main_, placer, dry_ ? 0 : memory->activation_bytes);

  footprint_ = placer.footprint;
  pool_arrays_ = placer.pool_arrays;
  output_rows_ = placer.allocate(DType::kInt64, {Batch::kMaxOutputs});
  hidden_ = placer.allocate(DType::kFloat32, {Batch::kMaxOutputs, model.width()});
  logits_ = placer.allocate(DType::kFloat32, {Batch::kMaxOutputs, model.vocabulary()});
  tokens_ = placer.allocate(DType::kFloat32, {Batch::kMaxOutputs});
  footprint_.input_output_bytes =
      4 * (count_elements(main_.embeddings) + count_elements(hidden_) + count_elements(logits_));
  if (dry_) return;
  footprint_.activation_bytes = memory->activation_bytes;
  footprint_.host.activation_bytes = memory->host_activation_bytes;
  for (size_t pool = 0; pool < pool_arrays_.size(); ++pool) {
    footprint_.pools[pool].size = memory->pages[pool];
  }
}

void Executor::place_weights(Placer& placer, Placer* host) {
  const Offload& offload = placement_.offload;
  const auto placer_of = [&](int64_t block) -> Placer& {
    placer.for_experts = block < offload.expert_blocks ? host : nullptr;
    return host != nullptr && block < offload.blocks ? *host : placer;
  };
  Footprint& footprint = placer.footprint;
  embedding_ = placer_of(0).embedding(model_.embedding);
  int64_t operations_before_tail = 0;
  for (const auto& block : model_.blocks) {
    layers_.push_back(placer_of(std::ssize(layers_)).place(*block));
    tail_attends_ |= block->reach() == Block::Reach::kReadsCache;
    if (block->reach() != Block::Reach::kWritesCache) continue;
    tail_ = std::ssize(layers_);
    operations_before_tail = footprint.layer_operations;
  }
  if (model_.collapse) collapse_ = placer.place(*model_.collapse);
  final_norm_ = placer.place(model_.final_norm);
  const bool needs_copy = offload.blocks > 0 && (!model_.head || model_.draft_head);
  const Placer::Placed embedding = needs_copy ? placer.embedding(model_.embedding) : embedding_;
  head_ = model_.head ? placer.vocabulary_parallel(*model_.head) : embedding;
  if (model_.draft_head) {
    draft_head_.emplace(model_, *model_.draft_head, placer_of(std::ssize(layers_)), embedding,
                        head_);
  }
  footprint.head_bytes = head_->bytes;
  footprint.dense_bytes += head_->bytes;
  footprint.tail_operations = footprint.layer_operations - operations_before_tail;
}

void Executor::allocate(Side& side, Placer& placer, int64_t activation_bytes) const {
  side.ids = placer.allocate(DType::kInt64, {Batch::kMaxTokens});
  side.embeddings = placer.allocate(DType::kFloat32, {Batch::kMaxTokens, model_.image_width()});
  if (!dry_) side.arena = ActivationArena(placer.allocate(DType::kFloat32, {activation_bytes / 4}));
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
  executor.footprint_.activation_bytes = 4 * executor.main_.arena.peak_floats();
  if (executor.host_)
    executor.footprint_.host.activation_bytes = 4 * executor.host_->arena.peak_floats();
  return executor.footprint_;
}

Executor::Outputs Executor::run(const Batch& batch, Profile* profile) {
  require(batch.size() <= Batch::kMaxTokens && batch.outputs() <= Batch::kMaxOutputs,
          "a batch has at most ", Batch::kMaxTokens, " tokens and ", Batch::kMaxOutputs,
          " outputs");
  if (!dry_) commit_pages(batch);
  const int64_t first = batch.for_draft_head ? 0 : placement_.offload.blocks;
  std::optional<Forward> host;
  Tensor offloaded;
  if (host_) {
    host_->arena.clear();
    host.emplace(Forward{host_->placement, host_->arena, profile, dry_, &batch});
    if (first > 0) offloaded = run_offloaded(*host, *host_);
  }
  main_.arena.clear();
  Forward forward{placement_, main_.arena, profile, dry_, &batch};
  BackendHold hold = forward.hold_backend();
  forward.host = host ? &*host : nullptr;
  forward.hold = &hold;
  prepare(forward, main_);
  if (draft_head_ && batch.for_draft_head) {
    return read_outputs(forward, draft_head_->run(forward, slice(hidden_, 0, {0, batch.size()})),
                        *draft_head_->head());
  }
  const Tensor residual = first > 0 ? take_over(forward, offloaded) : embed(forward);
  if (host && host->layer_inputs.rank > 0) {
    const Tensor& inputs = host->layer_inputs;
    Tensor flat(inputs.data, inputs.dtype, {inputs.shape[0], inputs.shape[1] * inputs.shape[2]});
    flat.strides[0] = inputs.strides[0];
    forward.layer_inputs = heads_of(take_over(forward, flat), inputs.shape[1], inputs.shape[2]);
  }
  const bool feeds_draft_head =
      model_.draft_head && model_.draft_head->has_cache && !batch.previous.empty();

  const int64_t count = std::ssize(layers_);
  const bool all_stay = batch.outputs() == batch.size() || feeds_draft_head;
  const Range tail{all_stay ? count : tail_, count};
  run_layers(forward, {first, tail.begin}, residual);
  if (draft_head_ && feeds_draft_head) draft_head_->store(forward, residual, final_norm_);
  if (batch.outputs() == batch.size()) return finish(forward, residual);

  // The tail plans anew, into memory that the queued ops still read.
  const bool plans_again = tail_attends_ && !tail.empty();
  if (!dry_ && (plans_again || batch.outputs() == 0)) {
    placement_.backend.read(slice(logits_, 0, {}));
    if (batch.outputs() == 0) return {};
    hold.pause();
    hold.resume();
  }
  const Tensor rows = select_outputs(forward);
  forward.batch = &output_batch_;
  forward.rows = &rows;
  if (plans_again) main_.groups.prepare(forward);
  const Tensor selected = forward.arena.keep(output_batch_.size(), residual.shape[1]);
  forward.norm_gate_add({.x = residual, .rows = &rows}, selected);
  run_layers(forward, tail, selected);
  return finish(forward, selected);
}

void Executor::prepare(Forward& forward, Side& side) {
  const Batch& batch = *forward.batch;
  side.groups.prepare(forward);
  indices_.clear();
  for (const Batch::Token& token : batch.tokens) indices_.push_back(token.id);
  for (const Range rows : batch.embedded) {
    if (const auto id = model_.images.token_id)
      std::fill_n(&indices_[rows.begin], rows.size(), *id);
  }
  forward.ids = forward.upload(indices_, side.ids);
  forward.image_embeddings = forward.upload(batch.embeddings, side.embeddings);
}

Tensor Executor::run_offloaded(Forward& host, Side& side) {
  const BackendHold hold = host.hold_backend();
  prepare(host, side);
  const Tensor residual = embed(host);
  run_layers(host, {0, placement_.offload.blocks}, residual);
  return residual;
}

Tensor Executor::embed(Forward& forward) {
  const Batch& batch = *forward.batch;
  const int64_t width = model_.width();
  const Tensor residual = forward.arena.keep(batch.size(), model_.streams * width);
  const Tensor first = model_.streams == 1 ? residual : forward.take(width);
  forward.embed(*embedding_, model_.embedding_scale, first);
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
    forward.arena.release();
  }
}

/// Makes a batch of the outputs alone, and gives their rows in the whole one.
Tensor Executor::select_outputs(const Forward& forward) {
  output_batch_.clear();
  output_batch_.wants_hidden = forward.batch->wants_hidden;
  output_batch_.vocabulary = forward.batch->vocabulary;
  output_batch_.draws = forward.batch->draws;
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

  const Draws& draws = forward.batch->draws;
  const Tensor tokens = slice(tokens_, 0, {0, std::ssize(draws.rows)});
  if (!draws.rows.empty()) {
    dynamic_cast<TokenDrawer&>(placement_.backend)
        .draw_tokens(draws, logits, static_cast<float>(model_.logit_cap), tokens);
  }
  hidden_on_host_.clear();
  if (forward.batch->wants_hidden) {  // a copy, since the next read may overwrite it
    std::ranges::copy(placement_.backend.read(hidden), std::back_inserter(hidden_on_host_));
  }
  if (!draws.rows.empty()) return {placement_.backend.read(tokens), hidden_on_host_};
  const std::span<float> values = placement_.backend.read(logits);
  if (model_.logit_cap != 0 && rank.leads() && !forward.batch->for_draft_head) {
    const Tensor on_host(values.data(), DType::kFloat32, {std::ssize(values)});
    softcap(on_host, model_.logit_cap, on_host);
  }
  return {values, hidden_on_host_};
}

ModelBackend& Executor::backend_of(const Array& array) const {
  return (host_ && array.device == Device::kCpu ? host_->placement : placement_).backend;
}

void Executor::commit_pages(size_t pool, int64_t last) {
  for (const Array& array : pool_arrays_[pool]) {
    const int64_t words = words_of_page(array, footprint_.pools[pool].size, 0).shape[0];
    backend_of(array).commit(array, (last + 1) * 4 * words);
  }
}

void Executor::commit_pages(const Batch& batch) {
  for (size_t pool = 0; pool < pool_arrays_.size(); ++pool) {
    int64_t last = 0;
    for (const Batch::Sequence& sequence : batch.sequences) {
      for (const int64_t page : sequence.pages[pool].pages) last = std::max(last, page);
    }
    commit_pages(pool, last);
  }
}

std::vector<float> Executor::export_page(size_t pool, int64_t page) {
  commit_pages(pool, page);
  std::vector<float> contents;
  contents.reserve(footprint_.pools[pool].page_bytes / 4);
  for (const Array& array : pool_arrays_[pool]) {
    const Tensor words = words_of_page(array, footprint_.pools[pool].size, page);
    const std::span<float> own = backend_of(array).read(words);
    contents.insert(contents.end(), own.begin(), own.end());
  }
  return contents;
}

void Executor::import_page(size_t pool, int64_t page, std::span<const float> contents) {
  const int64_t bytes = footprint_.pools[pool].page_bytes;
  require(4 * std::ssize(contents) == bytes, "a page of this pool has ", bytes, " bytes");
  commit_pages(pool, page);
  for (const Array& array : pool_arrays_[pool]) {
    const Tensor words = words_of_page(array, footprint_.pools[pool].size, page);
    backend_of(array).write({contents.data(), DType::kFloat32, {words.shape[0]}}, words);
    contents = contents.subspan(words.shape[0]);
  }
}

}  // namespace foveal::engine
