// Pages of 4-bit values and 5-bit keys, whose errors the softmax amplifies. They are rotated like
// BytePages. A code c of b bits stands for the odd level 2 c - (2^b - 1), so no level is wasted.
//
//   keys     for each part and each unit of 8 steps, [4 words of nibbles, 1 of fifth bits][token]
//   values   for each panel of 64 features, [2 steps of 4 tokens][feature]; a latent has none
//   scales   as in BytePages
#pragma once

#include "backends/cpu/kv_cache/byte_pages.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

/// Rotates x, and then replaces it with codes up to kTop. Gives the scale of their levels: of a few
/// that clip more and more, the one that leaves the least error.
template <int kTop>
float round_to_codes(HeadBuffer& x, int64_t size) {
  hadamard(x.data(), size, x.data());
  Float sizes{};
  for (int64_t index = 0; index < size; index += kLanes) sizes = max(sizes, abs(load(&x[index])));
  const Float whole = stretch(splat(max_lanes(sizes)), 0.5F * kTop);
  const auto codes_at = [&](int64_t index, Float factor) {
    return nearest(clamp(fma(load(&x[index]), factor, splat(0.5F * kTop)), 0, kTop));
  };
  const auto levels_at = [&](int64_t index, Float factor) {
    const Float levels = 2 * codes_at(index, factor) - kTop;
    return lane_numbers() < static_cast<float>(size - index) ? levels : Float{};
  };
  float best = -1;
  float scale = 0;
  Float chosen = whole;
  for (int trial = 0; trial < 6; ++trial) {
    const Float factor = whole * (1 + static_cast<float>(trial) * 0.9F / kTop);
    Float along{};
    Float squares{};
    for (int64_t index = 0; index < size; index += kLanes) {
      const Float levels = levels_at(index, factor);
      along = fma(levels, load(&x[index]), along);
      squares = fma(levels, levels, squares);
    }
    const float product = sum_lanes(along);
    const float fitted = product / sum_lanes(squares);
    if (!(fitted * product <= best))
      std::tie(best, scale, chosen) = std::tuple(fitted * product, fitted, factor);
  }
  for (int64_t index = 0; index < size; index += kLanes) store(&x[index], codes_at(index, chosen));
  return scale;
}

struct NibblePages {
  static constexpr int kKeyTop = 31, kValueTop = 15;
  static constexpr int kUnitSteps = 8, kUnitWords = 5;
  static constexpr uint32_t kNibbles = 15 * kEachByte;

  explicit NibblePages(const KvCacheShape& shape)
      : wide(shape),
        sizes(wide.sizes),
        units{ceil_div(wide.steps[0], kUnitSteps), ceil_div(wide.steps[1], kUnitSteps)},
        parts(wide.parts),
        latent(wide.latent),
        values_at(4 * kUnitWords * kPageSize * (units[0] + units[1])),
        scales_at(values_at + (latent ? 0 : 2 * wide.value_cells())),
        bytes(scales_at + wide.bytes - wide.scales_at) {}

  std::byte* page(const KvCache& cache, int64_t number, int64_t head) const {
    return static_cast<std::byte*>(cache.pages.data) + (number * wide.heads + head) * bytes;
  }
  Matrix<uint32_t> keys(std::byte* page, int part) const {
    return {reinterpret_cast<uint32_t*>(page) + part * units[0] * kUnitWords * kPageSize,
            kPageSize};
  }
  /// From `feature` to the end of its panel.
  Matrix<uint32_t> panel(std::byte* page, int64_t feature) const {
    const int64_t first = feature & -kPanelFeatures;
    return {
        reinterpret_cast<uint32_t*>(page + values_at) + first * (kPageSize / 8) + feature - first,
        std::min(kPanelFeatures, wide.value_strips * kLanes - first)};
  }
  /// Of a part of the keys or, after those, of the values.
  float* scales(std::byte* page, int part) const {
    return reinterpret_cast<float*>(page + scales_at) + part * kPageSize;
  }

  /// One step of a unit, for the tokens of a vector.
  template <class Word>
  FOVEAL_INLINE static Word key_codes(const uint32_t* unit, int step) {
    const Word nibbles = load_whole<Word>(unit + step / 2 * kPageSize) >> 4 * (step % 2);
    const Word fifths = load_whole<Word>(unit + 4 * kPageSize);
    return (nibbles & kNibbles) |
           ((step < 4 ? fifths << (4 - step) : fifths >> (step - 4)) & 16 * kEachByte);
  }
  FOVEAL_INLINE static Words value_codes(const uint32_t* pair, int step) {
    return load_whole<Words>(pair) >> 4 * step & kNibbles;
  }

  void put_key(HeadBuffer& x, std::byte* page, int part, int64_t place) const {
    scales(page, part)[place] = round_to_codes<kKeyTop>(x, sizes[part]);
    uint32_t cells[kMaxHeadSize / 4];
    std::fill_n(cells, units[part] * kUnitSteps, 0);
    for (int64_t index = 0; index < sizes[part]; index += kLanes) {
      store_bytes(cells + index / 4, to_nearest_int(load(&x[index])) & kKeyTop);
    }
    for (int64_t unit = 0; unit < units[part]; ++unit) {
      std::array<uint32_t, kUnitWords> words{};
      for (int step = 0; step < kUnitSteps; ++step) {
        const uint32_t cell = cells[unit * kUnitSteps + step];
        words[step / 2] |= (cell & kNibbles) << 4 * (step % 2);
        words[4] |= (cell >> 4 & kEachByte) << step;
      }
      for (int word = 0; word < kUnitWords; ++word)
        keys(page, part)[unit * kUnitWords + word][place] = words[word];
    }
  }

  void get_key(std::byte* page, int part, int64_t place, HeadBuffer& out) const {
    for (int64_t index = 0; index < sizes[part]; ++index) {
      const uint32_t* unit = keys(page, part)[index / 4 / kUnitSteps * kUnitWords] + place;
      const auto code = static_cast<int>(
          key_codes<uint32_t>(unit, static_cast<int>(index / 4 % kUnitSteps)) >> 8 * (index % 4) &
          kKeyTop);
      out[index] = static_cast<float>(2 * code - kKeyTop) * scales(page, part)[place];
    }
    store(&out[sizes[part]], Float{});
    hadamard(out.data(), sizes[part], out.data());
  }

  void put_value(HeadBuffer& x, std::byte* page, int64_t place) const {
    scales(page, parts)[place] = round_to_codes<kValueTop>(x, wide.value_size);
    const auto shift = static_cast<int>(8 * (place % 4) + 4 * (place / 4 % 2));
    for (int64_t feature = 0; feature < wide.value_size; feature += kLanes) {
      uint32_t* pair = panel(page, feature)[place / 8];
      const auto codes = bit_cast<Words>(to_nearest_int(load(&x[feature])) & kValueTop);
      store(pair, bit_cast<Float>((load_whole<Words>(pair) & ~(15U << shift)) | codes << shift));
    }
  }

  /// The same levels, as a page of `wide`.
  void widen(std::byte* page, std::byte* out, Prefetcher& prefetcher) const {
    const auto put = [](uint32_t* cells, Words codes, int shift) {
      store(cells, bit_cast<Float>(add_to_bytes(codes + codes, shift)));
    };
    for (int part = 0; part < parts; ++part) {
      for (int64_t step = 0; step < wide.steps[part]; ++step) {
        prefetcher.step();
        const uint32_t* unit = keys(page, part)[step / kUnitSteps * kUnitWords];
        for (int64_t token = 0; token < kPageSize; token += kLanes) {
          put(wide.keys(out, part)[step] + token,
              key_codes<Words>(unit + token, static_cast<int>(step % kUnitSteps)),
              kByteBias - kKeyTop);
        }
      }
    }
    for (int64_t feature = 0; !latent && feature < wide.value_size; feature += kLanes) {
      const Matrix<uint32_t> from = panel(page, feature);
      const Matrix<uint32_t> to = wide.panel(wide.values(out), feature);
      FOVEAL_UNROLL
      for (int step = 0; step < kPageSize / 4; ++step)
        put(to[step], value_codes(from[step / 2], step % 2), -kValueTop);
    }
    std::memcpy(out + wide.scales_at, page + scales_at, bytes - scales_at);
  }

  BytePages wide;
  std::array<int64_t, 2> sizes, units;
  int parts;
  bool latent;
  int64_t values_at, scales_at, bytes;
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
