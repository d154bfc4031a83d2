#include "backends/gpu/weight_layout.hpp"

#include <bit>
#include <cstring>

#include "backends/cpu/dispatch.hpp"
#include "backends/cpu/gemm/kernels.hpp"
#include "backends/cpu/ops/kernels.hpp"
#include "backends/cpu/parallel.hpp"

namespace foveal::gpu {
namespace {

/// These have four lanes on every processor.
const cpu::BlockKernels& block_kernels() {
  return cpu::byte_kernels_of<cpu::BlockKernels>(cpu::Target::kPortable);
}

Row floats_at(uint32_t* words, int64_t stride) {
  return {reinterpret_cast<std::byte*>(words), DType::kFloat32, 4 * stride};
}

void lay_out_plain(const StoredMatrix& matrix, const WeightLayout& layout, uint32_t* band) {
  const int64_t size = layout.bits / 8;
  const int64_t row_words = layout.units * layout.bits;
  cpu::parallel_ranges(layout.strips, 4 * matrix.columns, [&](Range strips) {
    std::vector<uint32_t> words(row_words);
    auto* bytes = reinterpret_cast<std::byte*>(words.data());
    const int64_t run = matrix.column_bytes == size ? matrix.columns : 1;
    for (int64_t row = 4 * strips.begin; row < std::min(4 * strips.end, matrix.rows); ++row) {
      for (int64_t column = 0; column < matrix.columns; column += run) {
        std::memcpy(bytes + column * size, matrix.row(row) + column * matrix.column_bytes,
                    run * size);
      }
      const int64_t lanes = layout.whole_rows ? 1 : 4;
      uint32_t* lane = band + round_down(row, lanes) * row_words + row % lanes;
      for (int64_t word = 0; word < row_words; ++word) lane[lanes * word] = words[word];
      for (int64_t block = 0; layout.header_words > 0 && block < layout.blocks; ++block) {
        uint32_t* header =
            band + 4 * (layout.headers() + row / 4 * layout.blocks + block) + row % 4;
        *header = std::bit_cast<uint32_t>(1.0F);
        if (!matrix.scales) continue;
        const std::byte* scale = matrix.entry(matrix.scales, row, block * layout.block);
        cpu::token_kernels().convert({const_cast<std::byte*>(scale), matrix.scales.dtype, 0}, 1,
                                     floats_at(header, 1));
      }
    }
  });
}

void lay_out_blocks(const StoredMatrix& matrix, const WeightLayout& layout, uint32_t* band) {
  constexpr int64_t kPanelStrips = cpu::kPanelColumns / 4;
  const int64_t code_words = layout.block / 8 * layout.bits;
  const int64_t strip_words = layout.blocks * (layout.header_words + code_words);
  const int64_t panels = ceil_div(layout.strips, kPanelStrips);
  cpu::parallel_each(panels, cpu::kPanelColumns * matrix.columns, [&](int64_t panel) {
    std::vector<uint32_t> packed(kPanelStrips * strip_words);
    const int64_t first = panel * cpu::kPanelColumns;
    block_kernels().pack(
        matrix.part(first, matrix.rows - first),
        {layout.format, matrix.columns, reinterpret_cast<std::byte*>(packed.data()),
         4 * strip_words, 4 * strip_words});
    const uint32_t* words = packed.data();
    const int64_t end = std::min((panel + 1) * kPanelStrips, layout.strips) * layout.blocks;
    for (int64_t block = panel * kPanelStrips * layout.blocks; block < end; ++block) {
      std::copy_n(words, layout.header_words,
                  band + 4 * layout.headers() + block * layout.header_words);
      std::copy_n(words + layout.header_words, code_words, band + block * code_words);
      words += layout.header_words + code_words;
    }
  });
}

}  // namespace

WeightLayout::WeightLayout(Format format, int64_t inputs, int64_t outputs, bool whole_rows)
    : format(format),
      outputs(outputs),
      strips(ceil_div(outputs, 4)),
      units(ceil_div(inputs, 32)),
      bits(is_plain(format) ? 8 * size_of(dtype_of(format)) : traits_of(format).bits),
      block(is_plain(format) ? kFloat8Block : traits_of(format).block),
      blocks(ceil_div(inputs, block)),
      header_words(is_plain(format)
                       ? (bits == 8 ? 4 : 0)
                       : block_kernels().strip_bytes(format, block) / 4 - block / 8 * bits),
      whole_rows(whole_rows) {}

WeightsSummary summarize(std::span<const Projection> parts, Gate gate) {
  return summary_of(parts, gate, [](const Projection& part) {
    return kVectorBytes *
           WeightLayout(part.format, part.matrix.columns, part.matrix.rows).vectors();
  });
}

std::array<uint32_t, 4> levels_of(Format format) {
  const std::span table = traits_of(format).table;
  std::array<uint32_t, 4> words{};
  for (size_t code = 0; code < table.size(); ++code) {
    words[code / 4] |= static_cast<uint32_t>(table[code] + 128) << 8 * (code % 4);
  }
  return words;
}

std::vector<uint32_t> lay_out(const Projection& projection, int64_t first_output,
                              const WeightLayout& layout) {
  std::vector<uint32_t> band(4 * layout.vectors());
  const StoredMatrix matrix = projection.matrix.part(first_output, layout.outputs);
  (is_plain(layout.format) ? lay_out_plain : lay_out_blocks)(matrix, layout, band.data());
  std::fill_n(&band[4 * layout.factor()], 4, std::bit_cast<uint32_t>(matrix.factor));
  if (projection.bias) {
    cpu::token_kernels().convert(projection.bias->from(first_output), layout.outputs,
                                 floats_at(&band[4 * layout.biases()], 1));
  }
  return band;
}

}  // namespace foveal::gpu
