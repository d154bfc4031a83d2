#include "backends/cpu/ops/kernels.hpp"

#include <algorithm>
#include <cmath>

#include "backends/cpu/simd/convert.hpp"
#include "backends/cpu/simd/shuffle.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {
namespace {

void convert(Row from, int64_t size, Row to) {
  constexpr int64_t kPiece = 512;
  alignas(Float) float values[kPiece];
  for (int64_t begin = 0; begin < size; begin += kPiece) {
    const int64_t count = std::min(kPiece, size - begin);
    read_row(from.from(begin), count, values);
    write_row(values, 1, count, to.from(begin));
  }
}

void rms_norm(const float* x, const float* gain, float epsilon, int64_t size, float* out) {
  Float squares{};
  for (int64_t index = 0; index < size; index += kLanes) {
    const Float value = load(x + index, size - index);
    squares = fma(value, value, squares);
  }
  const float factor = 1 / sqrtf(sum_lanes(squares) / static_cast<float>(size) + epsilon);
  for (int64_t index = 0; index < size; index += kLanes) {
    const int64_t left = size - index;
    store(out + index, load(x + index, left) * factor * load(gain + index, left), left);
  }
}

void rotate(const float* head, const float* rotation, int64_t size, Row to) {
  const int64_t pairs = size / 2;
  with_storage(to.dtype, [&]<class T>(T) {
    for (int64_t pair = 0; pair < pairs; pair += kLanes) {
      const int64_t left = pairs - pair;
      const Float cosine = load(rotation + pair, left);
      const Float sine = load(rotation + pairs + pair, left);
      const Float x = load(head + pair, left);
      const Float y = load(head + pairs + pair, left);
      store<T>(to.from(pair).data, fma(x, cosine, -y * sine), left);
      store<T>(to.from(pairs + pair).data, fma(y, cosine, x * sine), left);
    }
  });
}

void split_heads(const HeadSplit& split, int64_t token) {
  const int64_t query_heads = split.queries.shape[1];
  const int64_t size = split.queries.shape[2];
  const int64_t kv_heads = split.keys.shape[1];
  const int64_t page_size = split.keys.shape[2];
  const int64_t slot = static_cast<const int64_t*>(split.slots.data)[token];
  const auto* rotation = static_cast<const float*>(split.rotations.data) + token * size;
  const Row source = row_of(split.projections, token);
  const auto* heads = reinterpret_cast<const float*>(source.data);
  for (int64_t head = 0; head < query_heads; ++head) {
    rotate(heads + head * size, rotation, size, row_of(split.queries, token * query_heads + head));
  }
  const Rows keys(split.keys);
  const Rows values(split.values);
  for (int64_t head = 0; head < kv_heads; ++head) {
    rotate(heads + (query_heads + head) * size, rotation, size,
           keys.at(slot / page_size, head, slot % page_size));
    convert(source.from((query_heads + kv_heads + head) * size), size,
            values.at(slot / page_size, head, slot % page_size));
  }
}

constexpr TokenKernels kKernels{convert, rms_norm, split_heads};

}  // namespace
}  // namespace foveal::cpu::FOVEAL_NAMESPACE

namespace foveal::cpu {
template <>
const TokenKernels& compiled_kernels<TokenKernels, Target::FOVEAL_TARGET>() {
  return FOVEAL_NAMESPACE::kKernels;
}
}  // namespace foveal::cpu
