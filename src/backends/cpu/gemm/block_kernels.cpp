// GEMM with weights in blocks, in 8-bit integers. One row (GEMV) multiplies the strips as they are,
// and a few rows share each unit as it is widened to bytes in registers. For more, a chunk of the
// strips is widened in the first-level cache, so that a few kernels serve every format. The integer
// sums are exact, so all give the same bits.
#include <algorithm>

#include "backends/cpu/arena.hpp"
#include "backends/cpu/gemm/block_reader.hpp"
#include "backends/cpu/gemm/block_unit.hpp"
#include "backends/cpu/gemm/field_reader.hpp"
#include "backends/cpu/gemm/grid_reader.hpp"
#include "backends/cpu/gemm/kernels.hpp"
#include "backends/cpu/gemm/quantizer.hpp"
#ifdef FOVEAL_MATRIX_UNIT
#include "backends/cpu/gemm/block_matrix_unit.hpp"
#endif

namespace foveal::cpu::FOVEAL_NAMESPACE {
namespace {

constexpr int64_t kPanelStrips = kPanelColumns / kLanes;
constexpr int kRows = kTileStrips == 4 ? 6 : 3;
/// Up to here, keeping the sums in memory costs less than keeping the weights there. That takes a
/// byte dot, and registers for two widened units.
constexpr int kFewRows = kLanes == 16 && kByteBias > 0 ? 16 : 1;

template <int kFormat = static_cast<int>(Format::kQ8_0), class Visitor>
void with_format(Format format, const Visitor& visit) {
  if constexpr (is_block(static_cast<Format>(kFormat + 1))) {
    if (static_cast<int>(format) != kFormat) return with_format<kFormat + 1>(format, visit);
  }
  constexpr auto kOwn = static_cast<Format>(kFormat);
  visit(std::conditional_t<has_grid(kOwn), GridUnit<kOwn>, PackedUnit<kOwn>>{});
}

int64_t strip_bytes(Format format, int64_t inputs) {
  const int64_t bytes = has_grid(format) ? GridLayout(format).bytes : BlockLayout(format).bytes;
  return inputs / traits_of(format).block * bytes;
}

void pack(const StoredMatrix& matrix, const Panel& panel) {
  for (int64_t strip = 0; strip < kPanelStrips; ++strip) {
    const auto write = [&](auto&& source, const auto& layout, auto&& block) {
      for (int64_t index = 0; index < panel.inputs / layout.block; ++index) {
        source.read(index, block);
        write_block(layout, block, panel.strip(strip) + index * layout.bytes);
      }
    };
    const int64_t row = strip * kLanes;
    const BlockLayout layout(panel.format);
    if (has_grid(panel.format)) {
      write(GridReader(matrix, row), GridLayout(panel.format), LooseGridBlock{});
    } else if (is_plain(matrix.format)) {
      write(Quantizer(matrix, row, layout), layout, LooseBlock{});
    } else if (matrix.codes) {
      write(FieldReader(matrix, row), layout, LooseBlock{});
    } else {
      write(BlockReader(matrix, row), layout, LooseBlock{});
    }
  }
}

/// Calls visit(unit, that unit of each strip) in order, while fetching kAhead bytes further on.
/// That also crosses the pages at which hardware stops.
template <class Packed, int kStrips, int kAhead, class Visitor>
FOVEAL_INLINE void stream_units(const Panel& panel, int64_t first_strip, const Visitor& visit) {
  constexpr int64_t kUnitBytes = ceil_div(Packed::kLayout.bytes * kUnit, Packed::kLayout.block);
  const std::byte* first = panel.strip(first_strip);
  const int64_t stride = panel.stride;
  const uint64_t units = panel.inputs / kUnit;
  auto wanted = reinterpret_cast<uintptr_t>(first) + kAhead;
  typename Packed::Reader readers[kStrips];
  for (uint64_t unit = 0; unit < units; ++unit, wanted += kUnitBytes) {
    visit(unit, generate<kStrips>([&](int strip) FOVEAL_INLINED {
            FOVEAL_UNROLL
            for (int64_t line = 0; line < kUnitBytes; line += kCacheLine) {
              __builtin_prefetch(reinterpret_cast<const void*>(wanted + strip * stride + line));
            }
            return readers[strip].read(first + strip * stride, unit);
          }));
  }
}

template <class Packed, int kStrips>
[[gnu::noinline]] void gemv(const Panel& panel, PackedActivations packed, int64_t row, float* out) {
  for (int64_t first = 0; first < panel.columns / kLanes; first += kStrips) {
    Float sums[1][kStrips] = {};
    stream_units<Packed, kStrips, kStrips == 1 ? 4096 : 1024>(
        panel, first, [&](uint64_t unit, auto strips) FOVEAL_INLINED {
          add_unit<1>(sums, activations_of(packed, unit / kChunkUnits, row), unit % kChunkUnits,
                      strips.data());
        });
    unroll<kStrips>([&](auto strip) { store(out + (first + strip()) * kLanes, sums[0][strip()]); });
  }
}

template <class Packed>
[[gnu::noinline]] void multiply_few_rows(const Panel& panel, PackedActivations packed, Range rows,
                                         float* out) {
  constexpr int kStrips = 2;
  const int64_t count = rows.size();
  for (int64_t first = 0; first < panel.columns / kLanes; first += kStrips) {
    Float sums[kFewRows][kStrips];
    std::memset(sums, 0, count * sizeof(sums[0]));
    stream_units<Packed, kStrips, 256 * kLanes>(
        panel, first, [&](uint64_t unit, auto strips) FOVEAL_INLINED {
          Widened<Packed> wide[kStrips];
          unroll<kStrips>([&](auto strip)
                              FOVEAL_INLINED { wide[strip()].assign(strips[strip()]); });
          const QuantizedRow* left = activations_of(packed, unit / kChunkUnits, rows.begin);
          int64_t row = 0;
          _Pragma("GCC unroll 1") for (; row + 2 <= count; row += 2) {
            add_unit<2>(sums + row, left + row, unit % kChunkUnits, wide);
          }
          if (row < count) add_unit<1>(sums + row, left + row, unit % kChunkUnits, wide);
        });
    for (int64_t row = 0; row < count; ++row) {
      std::memcpy(out + row * kPanelColumns + first * kLanes, sums[row], sizeof(sums[row]));
    }
  }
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
[[gnu::noinline]] void multiply_tile(const Wide* weights, int64_t units, const QuantizedRow* packed,
                                     bool add, float* out, Lookahead& lookahead) {
  Lookahead ahead = lookahead;
  Float sums[kRowCount][kChunkStrips];
  for_each_sum<kRowCount, kChunkStrips>([&](auto row, auto strip) FOVEAL_INLINED {
    sums[row()][strip()] = add ? load(out + row() * kPanelColumns + strip() * kLanes) : Float{};
  });
  for (int64_t unit = 0; unit < units; ++unit) {
    ahead.step();
    add_unit<kRowCount>(sums, packed, unit, weights + unit * kChunkStrips);
  }
  for_each_sum<kRowCount, kChunkStrips>([&](auto row, auto strip) FOVEAL_INLINED {
    store(out + row() * kPanelColumns + strip() * kLanes, sums[row()][strip()]);
  });
  lookahead.wanted = ahead.wanted;
}

template <class Packed, class Wide>
[[gnu::noinline]] void widen_chunk(const Panel& panel, int64_t first_strip, Range units,
                                   Wide* out) {
  _Pragma("GCC unroll 1") for (int64_t strip = 0; strip < kChunkStrips; ++strip) {
    const std::byte* data = panel.strip(first_strip + strip);
    typename Packed::Reader reader;
    for (int64_t unit = 0; unit < units.size(); ++unit) {
      out[unit * kChunkStrips + strip].assign(reader.read(data, units.begin + unit));
    }
  }
}

template <class Wide>
using Widen = void (*)(const Panel&, int64_t, Range, Wide*);

template <class Wide>
[[gnu::noinline]] void unpack_column(const Panel& panel, int64_t column, float scale, float* out,
                                     Widen<Wide> widen) {
  constexpr UnitKind kKind = Wide::kKind;
  const int64_t lane = column % kLanes;
  const int64_t strip = column / kLanes;
  Wide chunk[kChunkUnits * kChunkStrips];
  for (int64_t index = 0, units = panel.inputs / kUnit; index < units; ++index) {
    if (index % kChunkUnits == 0) {
      widen(panel, round_down(strip, kChunkStrips), {index, std::min(units, index + kChunkUnits)},
            chunk);
    }
    const Wide& unit = chunk[index % kChunkUnits * kChunkStrips + strip % kChunkStrips];
    _Pragma("GCC unroll 1") for (int input = 0; input < kUnit; ++input) {
      const int group = input * kKind.groups / kUnit;
      const auto level =
          static_cast<int8_t>((unit.steps[input / 4][lane] >> 8 * (input % 4)) - kKind.bias);
      const float offset = kKind.offsets ? unit.offset(group)[lane] : 0;
      *out++ = (unit.scale(group)[lane] * static_cast<float>(level) + offset) * scale;
    }
  }
}

void unpack(const Panel& panel, int64_t column, float scale, float* out) {
  with_format(panel.format, [&]<class Packed>(Packed) {
    unpack_column(panel, column, scale, out, widen_chunk<Packed, Widened<Packed>>);
  });
}

/// Multiplies tiles of rows by a chunk of kChunkStrips strips.
struct VectorTiles {
  static constexpr int kMostRows = kRows;

  explicit VectorTiles(int64_t /*longest*/) {}

  template <class Wide>
  FOVEAL_INLINE static void multiply(int64_t rows, const Wide* weights, int64_t units,
                                     const QuantizedRow* packed, bool add, float* out,
                                     Lookahead& ahead) {
    with_constant<kRows>(
        rows, [&](auto count) { multiply_tile<count()>(weights, units, packed, add, out, ahead); });
  }
};

/// The longer tiles come last, so that a shorter one may read a row past its end.
template <class Tiles, class Wide>
[[gnu::noinline]] void gemm(const Panel& panel, PackedActivations packed, Range rows, float* sums,
                            Widen<Wide> widen) {
  const int64_t units = panel.inputs / kUnit;
  const int64_t unit_bytes = ceil_div(panel.strip_bytes, units);
  const int64_t tiles = ceil_div(rows.size(), Tiles::kMostRows);
  const int64_t lines = ceil_div(unit_bytes, tiles * kCacheLine);
  const int64_t least_rows = rows.size() / tiles;
  const int64_t shorter_tiles = tiles - rows.size() % tiles;
  const Tiles multiplier(ceil_div(rows.size(), tiles));
  Wide weights[kChunkUnits * kChunkStrips];
  for (int64_t strip = 0; strip < panel.columns / kLanes; strip += kChunkStrips) {
    for (int64_t chunk = 0; chunk * kChunkUnits < units; ++chunk) {
      const Range part{chunk * kChunkUnits, std::min(units, (chunk + 1) * kChunkUnits)};
      widen(panel, strip, part, weights);
      Lookahead ahead{reinterpret_cast<uintptr_t>(panel.strip(strip)) +
                          (part.begin + std::min(units, kChunkUnits)) * unit_bytes,
                      panel.stride, lines, ceil_div(unit_bytes, tiles * lines)};
      for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
        const int64_t count = least_rows + (tile < shorter_tiles ? 0 : 1);
        multiplier.multiply(count, weights, part.size(),
                            activations_of(packed, chunk, rows.begin + row), chunk > 0,
                            sums + row * kPanelColumns + strip * kLanes, ahead);
        row += count;
      }
    }
  }
}

void multiply_panel(const Panel& panel, PackedActivations packed, Range rows, float* sums) {
  with_format(panel.format, [&]<class Packed>(Packed) {
#ifdef FOVEAL_MATRIX_UNIT
    using Signed = SignedUnit<Packed>;
    if (rows.size() >= MatrixTiles<Signed>::kFewestRows) {
      return gemm<MatrixTiles<Signed>>(panel, packed, rows, sums, widen_chunk<Packed, Signed>);
    }
#endif
    if (rows.size() > kFewRows) {
      using Wide = std::conditional_t<kMmla, SignedUnit<Packed, true>, Widened<Packed>>;
      return gemm<VectorTiles>(panel, packed, rows, sums, widen_chunk<Packed, Wide>);
    }
    if constexpr (kFewRows > 1) {
      if (rows.size() > 1) return multiply_few_rows<Packed>(panel, packed, rows, sums);
    }
    constexpr int kStrips = Packed::kLayout.grid.size > 0 ? 1 : kTileStrips;  // for the registers
    if constexpr (kStrips * kLanes > kLeastColumns) {
      if (panel.columns < kPanelColumns) return gemv<Packed, 1>(panel, packed, rows.begin, sums);
    }
    gemv<Packed, kStrips>(panel, packed, rows.begin, sums);
  });
}

int64_t least_columns(int64_t rows) { return rows == 1 ? kLeastColumns : 2 * kLeastColumns; }

constexpr BlockKernels kKernels{{kLanes, kMatrixUnit ? 16 : kRows, strip_bytes, pack, unpack,
                                 input_row_bytes, prepare, least_columns, multiply_panel}};

}  // namespace
}  // namespace foveal::cpu::FOVEAL_NAMESPACE

FOVEAL_EXPORT_KERNELS(BlockKernels)
