#pragma once

#include <vector>

#include "backends/cpu/affinity.hpp"
#include "backends/cpu/gemm/kernels.hpp"
#include "core/model_backend.hpp"
#include "core/os/mapping.hpp"

namespace foveal::cpu {

/// One projection.
struct Panels {
  /// The panels that the threads of one NUMA node multiply, in its own memory.
  struct Slice {
    Range panels;
    std::byte* data;  // null if the weights are mapped
  };

  explicit Panels(const Projection& projection);

  int64_t outputs() const { return source.rows; }
  int64_t inputs() const { return source.columns; }
  int64_t count() const { return ceil_div(outputs(), kPanelColumns); }
  bool is_mapped() const { return slices[0].data == nullptr; }
  int64_t panel_bytes() const { return kPanelColumns / kernels->lanes * strip_bytes; }

  /// Mapped weights are packed into `scratch`, which has room for a panel.
  Panel panel(int64_t index, std::byte* scratch) const;
  void pack(int64_t index, const Panel& into) const;

  StoredMatrix source;  // whose memory lasts only if the weights are mapped
  Format format;
  const GemmKernels* kernels;
  int64_t strip_bytes;
  std::vector<Slice> slices;
  std::vector<float> bias;  // for whole panels, or empty
};

struct PackedWeights : Weights {
  using Weights::Weights;

  Gate gate;
  std::vector<Panels> parts;
  std::vector<std::shared_ptr<os::Mapping>> memory;
};

bool prefers_int16(Format stored);
WeightsSummary summarize(std::span<const Projection> parts, Gate gate);

/// Lays weights one after another in large mappings, so that small ones get huge pages too.
class WeightPacker {
 public:
  explicit WeightPacker(const std::vector<NodeShares>& nodes);

  std::unique_ptr<Weights> pack(std::span<const Projection> parts, Gate gate, Residence residence);

 private:
  struct NodeMemory : NodeShares {
    std::shared_ptr<os::Mapping> mapping = std::make_shared<os::Mapping>();
    int64_t used = 0;
  };

  std::byte* take(NodeMemory& memory, int64_t bytes) const;

  std::vector<NodeMemory> nodes_;
};

}  // namespace foveal::cpu
