#include "backends/cpu/gemm/packed_weights.hpp"

#include "backends/cpu/arena.hpp"
#include "backends/cpu/dispatch.hpp"
#include "backends/cpu/ops/kernels.hpp"
#include "backends/cpu/parallel.hpp"

namespace foveal::cpu {
namespace {

const GemmKernels* kernels_for(Format format) {
  const InstructionSet& instructions = active_instruction_set();
  if (is_plain(format))
    return &float_kernels_of<FloatKernels>(instructions.for_floats(dtype_of(format)));
  if (format == Format::kInt8) return &byte_kernels_of<Int8Kernels>(instructions.bytes);
  if (format == Format::kInt16) return &byte_kernels_of<Int16Kernels>(instructions.bytes);
  return &byte_kernels_of<BlockKernels>(instructions.bytes);
}

}  // namespace

Panels::Panels(const Projection& projection)
    : source(projection.matrix),
      format(projection.format),
      kernels(kernels_for(format)),
      strip_bytes(kernels->strip_bytes(format, inputs())),
      slices{{{0, count()}, nullptr}} {}

Panel Panels::panel(int64_t index, std::byte* scratch) const {
  if (!is_mapped()) {
    const auto& [panels, data] =
        *std::ranges::find_if(slices, [&](const Slice& slice) { return index < slice.panels.end; });
    return {format, inputs(), data + (index - panels.begin) * strip_bytes, strip_bytes,
            panels.size() * strip_bytes};
  }
  const Panel fresh{format, inputs(), scratch, strip_bytes, strip_bytes};
  pack(index, fresh);
  return fresh;
}

void Panels::pack(int64_t index, const Panel& into) const {
  kernels->pack(source.part(index * kPanelColumns, outputs() - index * kPanelColumns), into);
}

bool prefers_int16(Format stored) {
  const InstructionSet& instructions = active_instruction_set();
  return is_float(stored) && instructions.for_floats(dtype_of(stored)) == instructions.float32 &&
         byte_kernels_of<Int16Kernels>(instructions.bytes).beats_float32;
}

WeightsSummary summarize(std::span<const Projection> parts, Gate gate) {
  return summary_of(parts, gate, [](const Projection& part) {
    const Panels panels(part);
    return panels.count() * panels.panel_bytes();
  });
}

WeightPacker::WeightPacker(const std::vector<NodeShares>& nodes) {
  for (const NodeShares& node : nodes) nodes_.push_back({node});
}

std::unique_ptr<Weights> WeightPacker::pack(std::span<const Projection> parts, Gate gate,
                                            Residence residence) {
  auto weights = std::make_unique<PackedWeights>(summarize(parts, gate));
  weights->gate = gate;
  for (const Projection& part : parts) {
    Panels& panels = weights->parts.emplace_back(part);
    if (part.bias) {
      panels.bias.resize(panels.count() * kPanelColumns);
      token_kernels().convert(
          *part.bias, panels.outputs(),
          {reinterpret_cast<std::byte*>(panels.bias.data()), DType::kFloat32, 4});
    }
    if (residence == Residence::kMapped) continue;
    panels.slices.clear();
    for (NodeMemory& node : nodes_) {
      const Range own = node.of(panels.count(), nodes_.back().shares.end);
      panels.slices.push_back({own, take(node, own.size() * panels.panel_bytes())});
      weights->memory.push_back(node.mapping);
    }
    // In the same shares as GEMMs take, so that a page's first toucher is its reader.
    parallel_for<Deal::kInRuns>(panels.count(), threads(), [&](int64_t index, Worker) {
      panels.pack(index, panels.panel(index, nullptr));
    });
    if (residence != Residence::kLocked) continue;
    for (const auto& [own, data] : panels.slices) {
      os::Mapping::lock({data, static_cast<size_t>(own.size() * panels.panel_bytes())});
    }
  }
  return weights;
}

std::byte* WeightPacker::take(NodeMemory& memory, int64_t bytes) const {
  constexpr int64_t kMappingBytes = int64_t{64} << 20;
  bytes = round_up(std::max<int64_t>(bytes, 1), kCacheLine);
  if (memory.used + bytes > static_cast<int64_t>(memory.mapping->size())) {
    // Room for a whole number of these, since more of the same size tend to follow.
    const int64_t size = round_up(round_up(kMappingBytes, bytes), os::kHugePage);
    const auto node = nodes_.size() > 1 ? std::optional(memory.node) : std::nullopt;
    memory.mapping = std::make_shared<os::Mapping>(os::Mapping::zeros(size, node));
    memory.used = 0;
  }
  return memory.mapping->data() + std::exchange(memory.used, memory.used + bytes);
}

}  // namespace foveal::cpu
