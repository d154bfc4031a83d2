#include "backends/cuda/model/weights.hpp"

#include <bit>

#include "backends/gpu/weight_layout.hpp"

namespace foveal::cuda {
namespace {

template <class T>
std::shared_ptr<void> uploaded(Queue& queue, const std::vector<T>& values) {
  const std::span bytes = std::as_bytes(std::span(values));
  std::shared_ptr<void> memory = queue.allocate(std::ssize(bytes));
  queue.upload(bytes, memory.get());
  return memory;
}

Matrix describe(const gpu::WeightLayout& layout, const uint32_t* words, const void* grid,
                float factor) {
  const FormatTraits& traits = traits_of(layout.format);
  const auto levels = std::bit_cast<std::array<uint64_t, 2>>(gpu::levels_of(layout.format));
  return {.codes = words,
          .biases = reinterpret_cast<const float*>(words + 4 * layout.biases()),
          .headers = words + 4 * layout.headers(),
          .grid = static_cast<const uint32_t*>(grid),
          .low_levels = levels[0],
          .high_levels = levels[1],
          .format = layout.format,
          .outputs = static_cast<int>(layout.outputs),
          .units = static_cast<int>(layout.units),
          .bits = static_cast<int>(layout.bits),
          .zero = traits.zero,
          .block_pieces = static_cast<int>(layout.block / 16),
          .blocks = static_cast<int>(layout.blocks),
          .header_words = static_cast<int>(layout.header_words),
          .groups = is_plain(layout.format) ? 1 : traits.block / traits.group,
          .offsets = traits.offsets,
          .factor = factor,
          .grid_signs = traits.grid.signs,
          .high_bits = traits.grid.index_bits() - 8,
          .grid_step = traits.grid.step};
}

}  // namespace

DeviceWeights::DeviceWeights(Queue& queue, Grids& grids, std::span<const Projection> projections,
                             Gate gate)
    : Weights(gpu::summarize(projections, gate)), gate(gate) {
  for (const Projection& part : projections) {
    const gpu::WeightLayout layout(part.format, part.matrix.columns, part.matrix.rows, true);
    memory_.push_back(uploaded(queue, gpu::lay_out(part, 0, layout)));
    const auto* words = static_cast<const uint32_t*>(memory_.back().get());
    const foveal::Grid& own = traits_of(part.format).grid;
    std::shared_ptr<void>& grid = grids[own.points];
    if (!grid && own.size > 0)
      grid = uploaded(queue, std::vector(own.points, own.points + own.size));
    memory_.push_back(grid);
    parts.push_back(describe(layout, words, grid.get(), part.matrix.factor));
  }
}

const DeviceWeights::Table& DeviceWeights::table_of(Queue& queue, Members members) const {
  Table& table = tables_[members.size()];
  if (table.matrices) return table;
  std::vector<Matrix> all;
  for (size_t part = 0; part < parts.size(); ++part) {
    for (const auto& member : members) {
      table.mixed |= all.emplace_back(on_device(*member).parts[part]).format != parts[part].format;
    }
  }
  table.matrices = uploaded(queue, all);
  return table;
}

}  // namespace foveal::cuda
