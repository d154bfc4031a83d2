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
  return &byte_kernels_of<BlockKernels>(instructions.bytes);
}

}  // namespace

Panels::Panels(const Projection& projection)
    : source(projection.matrix),
      format(projection.format),
      kernels(kernels_for(format)),
      strip_bytes(kernels->strip_bytes(format, inputs())) {}

Panel Panels::panel(int64_t index, std::byte* scratch) const {
  if (data != nullptr) {
    return {format, inputs(), data + index * strip_bytes, strip_bytes, count() * strip_bytes};
  }
  const Panel fresh{format, inputs(), scratch, strip_bytes, strip_bytes};
  pack(index, fresh);
  return fresh;
}

void Panels::pack(int64_t index, const Panel& into) const {
  kernels->pack(source.part(index * kPanelColumns, outputs() - index * kPanelColumns), into);
}

WeightsSummary summarize(std::span<const Projection> parts, Gate gate) {
  return summary_of(parts, gate, [](const Projection& part) {
    const Panels panels(part);
    return panels.count() * panels.panel_bytes();
  });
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
    const int64_t bytes = panels.count() * panels.panel_bytes();
    panels.data = take(bytes);
    weights->memory.push_back(mapping_);
    // In the same shares as GEMMs take, so that a page's first toucher is its reader.
    parallel_shares(panels.count(), threads(), [&](int64_t index, Worker) {
      panels.pack(index, panels.panel(index, nullptr));
    });
    if (residence == Residence::kLocked)
      os::Mapping::lock({panels.data, static_cast<size_t>(bytes)});
  }
  return weights;
}

std::byte* WeightPacker::take(int64_t bytes) {
  constexpr int64_t kMappingBytes = int64_t{64} << 20;
  bytes = round_up(bytes, kCacheLine);
  if (used_ + bytes > static_cast<int64_t>(mapping_->size())) {
    // Room for a whole number of these, since more of the same size tend to follow.
    const int64_t size = round_up(round_up(kMappingBytes, bytes), os::kHugePage);
    mapping_ = std::make_shared<os::Mapping>(os::Mapping::zeros(size));
    used_ = 0;
  }
  return mapping_->data() + std::exchange(used_, used_ + bytes);
}

}  // namespace foveal::cpu
