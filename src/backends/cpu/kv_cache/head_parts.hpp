#pragma once

#include "backends/cpu/kv_cache/layout.hpp"
#include "backends/cpu/ops/normalize.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

inline constexpr int64_t kHeadsAhead = 4;

/// One token's head lies too far from the next token's for the hardware to guess.
FOVEAL_INLINE void prefetch_head(const Tensor& x, int64_t token, int64_t head) {
  if (token >= x.shape[0]) return;
  const float* first = floats_of(x, token, head);
  for (int64_t index = 0; index < x.shape[2]; index += kCacheLine / kSize<float>) {
    __builtin_prefetch(first + index);
  }
}

/// One head, normalized, rotated and then padded with zeros. Interleaved pairs come out split in
/// halves, which changes no product of a query and a key.
inline void read_head(const HeadPart& part, int64_t token, int64_t head, int64_t rotation_row,
                      HeadBuffer& out) {
  const int64_t size = part.x.shape[2];
  const float* x = floats_of(part.x, token, head);
  HeadBuffer normed;
  if (part.norm != nullptr && *part.norm) {
    normalize(x, *part.norm, normed.data());
    x = normed.data();
  }
  const int64_t pairs = part.rotations == nullptr ? 0 : part.rotations->shape[1] / 2;
  for_each_vector(size - 2 * pairs, [&](int64_t index, auto... count) {
    store(&out[2 * pairs + index], load(x + 2 * pairs + index, count...));
  });
  if (pairs > 0) {
    const float* rotation = floats_of(*part.rotations, rotation_row);
    for_each_vector(pairs, [&](int64_t pair, auto... count) {
      const auto [first, second] =
          part.interleaved ? unzip(load(x + 2 * pair, 2 * count...),
                                   load(x + 2 * pair + kLanes, (2 * count - kLanes)...))
                           : std::array{load(x + pair, count...), load(x + pairs + pair, count...)};
      const Float cosine = load(rotation + pair, count...);
      const Float sine = load(rotation + pairs + pair, count...);
      store(&out[pair], fma(first, cosine, -second * sine), count...);
      store(&out[pairs + pair], fma(second, cosine, first * sine), count...);
    });
  }
  store(&out[size], Float{});
}

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
