#include "backends/webgpu/states.hpp"

#include "backends/webgpu/copy.hpp"
#include "backends/webgpu/launch.hpp"

namespace foveal::webgpu {
namespace {

/// A view of the first features of `rows` [..., rows, size] in the shape of `like` [..., features].
Tensor shaped_like(Tensor rows, const Tensor& like, int row_axes) {
  int64_t stride = rows.strides[rows.rank - 2];
  rows.rank = like.rank;
  rows.shape = like.shape;
  rows.strides.fill(1);
  for (int axis = row_axes - 1; axis >= 0; --axis) {
    rows.strides[axis] = stride;
    stride *= like.shape[axis];
  }
  return rows;
}

}  // namespace

void finish(const States& states, const Tensor& out, const Tensor& lse) {
  std::vector<uint32_t> words;
  append_words(states.queries, words);
  const Binding table = Queue::get().constants(words);
  const int64_t tokens = out.shape[0] * out.shape[2];
  Tensor sinks = states.sinks;
  std::swap(sinks.shape[1], sinks.shape[3]);
  std::swap(sinks.strides[1], sinks.strides[3]);

  for (const Tensor* result : {&out, &lse}) {
    if (result->data == nullptr) continue;
    const auto choose = [&](const Region& region) {
      return axis_to_cut(region, {crop(*result, region)}, 3);
    };
    for_each_part(region_of(*result), choose, [&](const Region& region) {
      const Tensor part = crop(*result, region);
      Launch("finish")
          .flag("LOG_SUM_EXP", result == &lse)
          .flag("SINKS", sinks.data != nullptr)
          .flag("NORMALIZED", states.normalized)
          .table(table)
          .given("origin", {region[0].begin, region[1].begin, region[2].begin, 0})
          .given("microbatch_queries", out.shape[2])
          .given("microbatch_tokens", tokens)
          .given("passes", std::ssize(states.queries) / tokens)
          .given_float("v_scale", states.scale)
          .reads("states", states.states)
          .reads("sinks", sinks, Launch::Access::kElements)
          .writes("out", part)
          .run_over(part);
    });
  }
}

/// Its rows become the heads of one token.
void merge_states(std::span<const AttentionState> states, const AttentionState& result) {
  if (count_elements(result.lse) == 0) return;
  Queue& queue = Queue::get();
  const int axes = result.lse.rank;
  const int64_t size = result.out.shape[axes];
  const int64_t count = std::ssize(states);
  const auto rows_in = [&](const Region& region) {
    return count_elements(crop(result.lse, region));
  };
  const auto choose = [&](const Region& region) {
    return outer_axis(region, axes,
                      4 * count * rows_in(region) * state_size(size) > Queue::scratch_bytes());
  };
  for_each_part(region_of(result.out), choose, [&](const Region& region) {
    const int64_t rows = rows_in(region);
    const Tensor out = crop(result.out, region);
    const Tensor lse = crop(result.lse, region);
    const Array gathered = queue.scratch(DType::kFloat32, {1, count, rows, state_size(size)});
    for (int64_t index = 0; index < count; ++index) {
      const Tensor own = slice(gathered, 1, {index, index + 1});
      convert(crop(states[index].out, region), shaped_like(own, out, axes));
      convert(crop(states[index].lse, region),
              shaped_like(slice(own, 3, {round_up(size, 4), state_size(size)}), lse, axes));
    }
    const Array merged = queue.scratch(DType::kFloat32, {1, rows, 1, size});
    const Array merged_lse = queue.scratch(DType::kFloat32, {1, rows, 1, 1});
    const Query all{.states = static_cast<uint32_t>(count)};
    finish({.states = gathered, .queries = {&all, 1}, .normalized = true}, merged, merged_lse);
    convert(shaped_like(merged, out, axes), out);
    convert(shaped_like(merged_lse, lse, axes), lse);
  });
}

}  // namespace foveal::webgpu
