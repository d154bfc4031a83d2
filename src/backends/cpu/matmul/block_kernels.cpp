// Products with quantized weights, in 8-bit integers. One row multiplies the strips as they are.
// For more, a chunk of the strips is widened to bytes in the first-level cache, so that a few
// kernels serve every format. The integer sums are exact, so both give the same bits.
#include <algorithm>

#include "backends/cpu/arena.hpp"
#include "backends/cpu/matmul/block_reader.hpp"
#include "backends/cpu/matmul/kernels.hpp"
#include "backends/cpu/matmul/quantizer.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {
namespace {

constexpr int64_t kPanelStrips = kPanelColumns / kLanes;
constexpr int64_t kChunkUnits = 16;
constexpr int kStrips = 2;  // a tile holds both integer and float sums
constexpr int kRows = kTileStrips == 4 ? 6 : 3;

/// A chunk of one row of activations. The rows of a chunk lie together.
struct Activations {
  int8_t levels[kChunkUnits][kUnit];
  float scale[kChunkUnits];
  int32_t start[kChunkUnits];  // -128 times the sum of the levels, which cancels the weights' bias
  int32_t first_half_start[kChunkUnits];
  float sum[kChunkUnits];  // of the rounded activations, which the weights' offsets multiply
};

Activations* activations_of(Left left, int64_t chunk, int64_t row) {
  return reinterpret_cast<Activations*>(left.data) + chunk * left.rows + row;
}

template <int kFormat = static_cast<int>(Format::kQ8_0), class Visitor>
void with_format(Format format, const Visitor& visit) {
  if constexpr (kFormat + 1 < std::size(kFormats)) {
    if (static_cast<int>(format) != kFormat) return with_format<kFormat + 1>(format, visit);
  }
  visit(PackedUnit<static_cast<Format>(kFormat)>{});
}

int64_t strip_bytes(Format format, int64_t inputs) {
  const BlockLayout layout(format);
  return inputs / layout.block * layout.bytes;
}

void pack(const StoredMatrix& matrix, const Panel& panel) {
  const BlockLayout layout(panel.format);
  LooseBlock block;
  for (int64_t strip = 0; strip < kPanelStrips; ++strip) {
    const auto write = [&](auto&& source) {
      for (int64_t index = 0; index < panel.inputs / layout.block; ++index) {
        source.read(index, block);
        write_block(layout, block, panel.strip(strip) + index * layout.bytes);
      }
    };
    if (is_plain(matrix.format)) {
      write(Quantizer(matrix, strip * kLanes, layout));
    } else {
      write(BlockReader(matrix, strip * kLanes));
    }
  }
}

int64_t left_row_bytes(int64_t inputs) {
  return ceil_div(inputs, kChunkUnits * kUnit) * kSize<Activations>;
}

/// Lane i of the result combines the lanes of vectors[i].
template <class Combine>
FOVEAL_INLINE Float combine_each(std::array<Float, kLanes> vectors, Combine combine) {
  unroll<std::countr_zero<unsigned>(kLanes)>([&](auto round) FOVEAL_INLINED {
    constexpr int kPairs = kLanes >> (round() + 1);
    FOVEAL_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const auto [even, odd] = unzip(vectors[2 * pair], vectors[2 * pair + 1]);
      vectors[pair] = combine(even, odd);
    }
  });
  return vectors[0];
}

/// kLanes units at a time, so that their maxima and sums share shuffles.
void prepare(const float* x, int64_t inputs, Left left, int64_t row) {
  constexpr int kVectors = kUnit / kLanes;
  for (int64_t first = 0; first < inputs / kUnit; first += kLanes) {
    Activations& out = *activations_of(left, first / kChunkUnits, row);
    const int64_t place = first % kChunkUnits;
    const auto part = [&](int unit, int vector) {
      return load(x + std::min((first + unit) * kUnit, inputs - kUnit) + vector * kLanes);
    };
    const auto sizes = generate<kLanes>([&](int unit) {
      Float largest = abs(part(unit, 0));
      for (int vector = 1; vector < kVectors; ++vector) {
        largest = max(largest, abs(part(unit, vector)));
      }
      return largest;
    });
    const Float largest = combine_each(sizes, [](Float a, Float b) { return max(a, b); });
    float factors[kLanes];
    store(factors, stretch(largest, 127));

    std::array<std::array<Float, kLanes>, 2> halves{};
    for (int unit = 0; unit < kLanes; ++unit) {
      FOVEAL_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        const Float levels = part(unit, vector) * factors[unit];
        store_bytes(&out.levels[place + unit][vector * kLanes], to_nearest_int(levels));
        halves[2 * vector / kVectors][unit] += nearest(levels);
      }
    }
    const auto add = [](Float a, Float b) { return a + b; };
    const Float first_half = combine_each(halves[0], add);
    const Float whole = first_half + combine_each(halves[1], add);
    const Float scale = largest / 127 + whole * 0;  // NaN if any activation is not finite
    store(out.scale + place, scale);
    store(out.start + place, bit_cast<Float>(to_nearest_int(whole * -128)));
    store(out.first_half_start + place, bit_cast<Float>(to_nearest_int(first_half * -128)));
    store(out.sum + place, whole * scale);
  }
}

/// A PackedUnit, widened.
template <UnitKind kUnitKind>
struct WideUnit {
  static constexpr UnitKind kKind = kUnitKind;

  FOVEAL_INLINE Words levels(int step) const { return steps[step]; }
  FOVEAL_INLINE Float scale(int group) const { return factors[group]; }
  FOVEAL_INLINE Float offset(int group) const { return factors[kKind.groups + group]; }

  template <class Packed>
  FOVEAL_INLINE void assign(Packed packed) {
    FOVEAL_UNROLL
    for (int step = 0; step < kUnitSteps; ++step) steps[step] = packed.levels(step);
    FOVEAL_UNROLL
    for (int group = 0; group < kKind.groups; ++group) {
      factors[group] = packed.scale(group);
      if constexpr (kKind.offsets) factors[kKind.groups + group] = packed.offset(group);
    }
  }

  Words steps[kUnitSteps];
  Float factors[kKind.offsets ? 2 * kKind.groups : kKind.groups];
};
template <class Packed>
using Widened = WideUnit<Packed::kKind>;

void unpack(const Panel& panel, int64_t column, float scale, float* out) {
  const int64_t lane = column % kLanes;
  with_format(panel.format, [&]<class Packed>(Packed) {
    Widened<Packed> unit;
    for (int64_t first = 0; first < panel.inputs; first += kUnit) {
      unit.assign(Packed::at(panel.strip(column / kLanes), first / kUnit));
      _Pragma("GCC unroll 1") for (int input = 0; input < kUnit; ++input) {
        const int group = input * Packed::kKind.groups / kUnit;
        const auto level = static_cast<int8_t>((unit.steps[input / 4][lane] >> 8 * (input % 4)) -
                                               Packed::kKind.bias);
        const float offset = Packed::kKind.offsets ? unit.offset(group)[lane] : 0;
        out[first + input] = (unit.scale(group)[lane] * static_cast<float>(level) + offset) * scale;
      }
    }
  });
}

/// sums[row][strip] += one unit of the rows of `left`, times that of each strip.
template <int kRowCount, int kStripCount, class Unit>
FOVEAL_INLINE void add_unit(Float (&sums)[kRowCount][kStripCount], const Activations* left,
                            int64_t unit, const Unit* strips) {
  constexpr UnitKind kKind = Unit::kKind;
  constexpr int kSteps = kUnitSteps / kKind.groups;
  const auto factor = [&](int row, int step) {
    return splat_word(&left[row].levels[unit][4 * step]);
  };
  const auto levels = [&](int step) FOVEAL_INLINED {
    return generate<kStripCount>([&](int strip)
                                     FOVEAL_INLINED { return strips[strip].levels(step); });
  };
  unroll<kKind.groups>([&](auto group) FOVEAL_INLINED {
    const auto start = [&](int row) FOVEAL_INLINED {
      const Int whole = Int{} + left[row].start[unit];
      if constexpr (kKind.groups == 1) return whole;
      const Int first = Int{} + left[row].first_half_start[unit];
      return group() == 0 ? first : whole - first;
    };
    ByteAccumulator<kRowCount, kStripCount> dots([&](int row) FOVEAL_INLINED {
      if constexpr (kKind.bias == 0) return Int{};
      return start(row) >> std::countr_zero<unsigned>(128 / std::max(kKind.bias, 1));
    });
    constexpr int kAtOnce = std::max(kKind.pair_steps, 1);
    unroll<kSteps / kAtOnce>([&](auto index) FOVEAL_INLINED {
      const int step = group() * kSteps + index() * kAtOnce;
      if constexpr (kKind.pair_steps > 0) {
        dots.template add_in_pairs<kAtOnce>(step, factor, levels);
      } else {
        dots.add([&](int row) { return factor(row, step); }, levels(step));
      }
    });
    dots.for_each([&](auto row, auto strip, Float dot) FOVEAL_INLINED {
      const float scale = left[row()].scale[unit];
      Float& sum = sums[row()][strip()];
      sum = fma(dot, strips[strip()].scale(group()) * scale, sum);
      if constexpr (kKind.offsets) {
        const Float total = kKind.groups == 1 ? splat(left[row()].sum[unit])
                                              : to_float(start(row())) * (scale / -128);
        sum = fma(strips[strip()].offset(group()), total, sum);
      }
    });
  });
}

template <class Packed>
[[gnu::noinline]] void multiply_row(const Panel& panel, int64_t first_strip, Left left, int64_t row,
                                    float* out) {
  constexpr int64_t kNear = 1024;  // also crosses the pages at which hardware stops
  constexpr int64_t kUnitBytes = ceil_div(Packed::kLayout.bytes * kUnit, Packed::kLayout.block);
  const std::byte* first = panel.strip(first_strip);
  const int64_t stride = panel.stride;
  auto wanted = reinterpret_cast<uintptr_t>(first) + kNear;
  Float sums[1][kTileStrips] = {};
  for (int64_t unit = 0; unit < panel.inputs / kUnit; ++unit, wanted += kUnitBytes) {
    const auto strips = generate<kTileStrips>([&](int strip) FOVEAL_INLINED {
      FOVEAL_UNROLL
      for (int64_t line = 0; line < kUnitBytes; line += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const void*>(wanted + strip * stride + line));
      }
      return Packed::at(first + strip * stride, unit);
    });
    add_unit(sums, activations_of(left, unit / kChunkUnits, row), unit % kChunkUnits,
             strips.data());
  }
  unroll<kTileStrips>([&](auto strip) { store(out + strip() * kLanes, sums[0][strip()]); });
}

/// Fetches the next chunk of two strips, some lines with each unit of each tile.
struct Lookahead {
  uintptr_t wanted;
  int64_t stride;
  int64_t lines;
  int64_t rate;

  FOVEAL_INLINE void step() {
    int64_t line = 0;
    _Pragma("GCC unroll 1") do {
      __builtin_prefetch(reinterpret_cast<const void*>(wanted));
      __builtin_prefetch(reinterpret_cast<const void*>(wanted + stride));
      wanted += rate;
    }
    while (++line < lines);
  }
};

template <int kRowCount, class Wide>
[[gnu::noinline]] void multiply_tile(const Wide* weights, int64_t units, const Activations* left,
                                     bool add, float* out, Lookahead& lookahead) {
  Lookahead ahead = lookahead;
  Float sums[kRowCount][kStrips];
  for_each_sum<kRowCount, kStrips>([&](auto row, auto strip) FOVEAL_INLINED {
    sums[row()][strip()] = add ? load(out + row() * kPanelColumns + strip() * kLanes) : Float{};
  });
  for (int64_t unit = 0; unit < units; ++unit) {
    ahead.step();
    add_unit(sums, left, unit, weights + unit * kStrips);
  }
  for_each_sum<kRowCount, kStrips>([&](auto row, auto strip) FOVEAL_INLINED {
    store(out + row() * kPanelColumns + strip() * kLanes, sums[row()][strip()]);
  });
  lookahead.wanted = ahead.wanted;
}

template <class Packed>
[[gnu::noinline]] void widen_chunk(const Panel& panel, int64_t first_strip, Range units,
                                   Widened<Packed>* out) {
  for (int64_t unit = units.begin; unit < units.end; ++unit) {
    for (int64_t strip = first_strip; strip < first_strip + kStrips; ++strip) {
      out++->assign(Packed::at(panel.strip(strip), unit));
    }
  }
}

template <class Wide>
[[gnu::noinline]] void multiply_rows(const Panel& panel, Left left, Range rows, float* sums,
                                     void (*widen)(const Panel&, int64_t, Range, Wide*)) {
  const int64_t units = panel.inputs / kUnit;
  const int64_t unit_bytes = ceil_div(panel.strip_bytes, units);
  const int64_t tiles = ceil_div(rows.size(), kRows);
  const int64_t lines = ceil_div(unit_bytes, tiles * kCacheLine);
  const int64_t least_rows = rows.size() / tiles;
  const int64_t longer_tiles = rows.size() % tiles;
  Wide weights[kChunkUnits * kStrips];
  for (int64_t strip = 0; strip < kPanelStrips; strip += kStrips) {
    for (int64_t chunk = 0; chunk * kChunkUnits < units; ++chunk) {
      const Range part{chunk * kChunkUnits, std::min(units, (chunk + 1) * kChunkUnits)};
      widen(panel, strip, part, weights);
      Lookahead ahead{reinterpret_cast<uintptr_t>(panel.strip(strip)) +
                          (part.begin + std::min(units, kChunkUnits)) * unit_bytes,
                      panel.stride, lines, ceil_div(unit_bytes, tiles * lines)};
      for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
        with_constant<kRows>(least_rows + (tile < longer_tiles ? 1 : 0), [&](auto count) {
          multiply_tile<count()>(weights, part.size(),
                                 activations_of(left, chunk, rows.begin + row), chunk > 0,
                                 sums + row * kPanelColumns + strip * kLanes, ahead);
          row += count();
        });
      }
    }
  }
}

void multiply_panel(const Panel& panel, Left left, Range rows, float* sums) {
  with_format(panel.format, [&]<class Packed>(Packed) {
    if (rows.size() > 1) return multiply_rows(panel, left, rows, sums, widen_chunk<Packed>);
    for (int64_t strip = 0; strip < kPanelStrips; strip += kTileStrips) {
      multiply_row<Packed>(panel, strip, left, rows.begin, sums + strip * kLanes);
    }
  });
}

constexpr BlockKernels kKernels{
    {kLanes, kRows, strip_bytes, pack, unpack, left_row_bytes, prepare, multiply_panel}};

}  // namespace
}  // namespace foveal::cpu::FOVEAL_NAMESPACE

namespace foveal::cpu {
template <>
const BlockKernels& compiled_kernels<BlockKernels, Target::FOVEAL_TARGET>() {
  return FOVEAL_NAMESPACE::kKernels;
}
}  // namespace foveal::cpu
