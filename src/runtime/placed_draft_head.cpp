#include "runtime/placed_draft_head.hpp"

namespace foveal::engine {

PlacedDraftHead::PlacedDraftHead(const ModelSpec& model, const DraftHead& spec, Placer& placer,
                                 Placer::Placed embedding, Placer::Placed head)
    : model_(model), embedding_(std::move(embedding)), head_(std::move(head)) {
  const Footprint before = placer.footprint;
  embedding_norm_ = placer.place(spec.embedding_norm);
  hidden_norm_ = placer.place(spec.hidden_norm);
  input_ = placer.replicated(spec.input);
  for (const auto& block : spec.blocks) layers_.push_back(placer.place(*block));
  final_norm_ = placer.place(spec.final_norm);
  if (spec.head) head_ = placer.vocabulary_parallel(*spec.head);
  if (spec.output) output_ = placer.replicated(*spec.output);
  states_ =
      placer.allocate(DType::kFloat32, {Batch::kMaxOutputs + Batch::kMaxTokens, model.width()});
  rows_ = placer.allocate(DType::kInt64, {Batch::kMaxTokens});
  placer.footprint.dense_bytes = before.dense_bytes;
  placer.footprint.layer_operations = before.layer_operations;
  placer.footprint.draft_head_bytes = head_->bytes;
}

Tensor PlacedDraftHead::first_residual(Forward& forward, const Tensor* rows) {
  const int64_t width = model_.width();
  const Tensor embedded = forward.take(width);
  const Tensor joined = forward.take(2 * width);
  const Tensor states = rows ? Tensor(states_) : slice(states_, 0, {0, joined.shape[0]});
  forward.embed(*embedding_, model_.embedding_scale, embedded);
  forward.norm_gate_add({embedded, &embedding_norm_}, slice(joined, 1, {0, width}));
  forward.norm_gate_add({states, &hidden_norm_, rows}, slice(joined, 1, {width, 2 * width}));
  const Tensor residual = forward.arena.keep(joined.shape[0], input_->outputs);
  forward.project("draft input", joined, {}, *input_, residual, false);
  forward.arena.release();
  return residual;
}

void PlacedDraftHead::store(Forward& forward, const Tensor& residual, const Norm& final_norm) {
  const Batch& batch = *forward.batch;
  constexpr int64_t kFirst = Batch::kMaxOutputs;
  indices_.clear();
  for (int64_t index = 0; const Batch::Sequence& sequence : batch.sequences) {
    if (sequence.trunk < 0) {
      indices_.push_back(index++);
    } else {
      const Batch::Sequence& trunk = batch.sequences[sequence.trunk];
      indices_.push_back(kFirst + trunk.rows.begin + sequence.cached - trunk.cached - 1);
    }
    for (int64_t row = sequence.rows.begin; row + 1 < sequence.rows.end; ++row)
      indices_.push_back(kFirst + row);
  }
  forward.upload(batch.previous, states_);
  const Tensor rows = forward.upload(indices_, rows_);
  forward.norm_gate_add({residual, &final_norm},
                        slice(states_, 0, {kFirst, kFirst + batch.size()}));
  const Tensor own = first_residual(forward, &rows);
  forward.only_stores = true;
  layers_[0](forward, own, own, true);
  forward.only_stores = false;
  forward.arena.release();
}

Tensor PlacedDraftHead::run(Forward& forward, const Tensor& hidden) {
  forward.upload(forward.batch->previous, states_);
  const Tensor residual = first_residual(forward, nullptr);
  for (const Layer& layer : layers_) {
    layer(forward, residual, residual, true);
    forward.arena.release();
  }
  const Tensor normed = output_ ? forward.take(residual.shape[1]) : hidden;
  forward.norm_gate_add({residual, &final_norm_}, normed);
  if (output_) forward.project("draft output", normed, {}, *output_, hidden, false);
  return normed;
}

}  // namespace foveal::engine
