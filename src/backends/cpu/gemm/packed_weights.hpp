#pragma once

#include <vector>

#include "backends/cpu/gemm/kernels.hpp"
#include "core/model_backend.hpp"
#include "core/os/mapping.hpp"

namespace foveal::cpu {

/// One projection.
struct Panels {
  explicit Panels(const Projection& projection);

  int64_t outputs() const { return source.rows; }
  int64_t inputs() const { return source.columns; }
  int64_t count() const { return ceil_div(outputs(), kPanelColumns); }
  int64_t panel_bytes() const { return kPanelColumns / kernels->lanes * strip_bytes; }

  /// Mapped weights are packed into `scratch`, which has room for a panel.
  Panel panel(int64_t index, std::byte* scratch) const;
  void pack(int64_t index, const Panel& into) const;

  StoredMatrix source;  // whose memory lasts only if the weights are mapped
  Format format;
  const GemmKernels* kernels;
  int64_t strip_bytes;
  std::byte* data = nullptr;  // unless they are mapped
  std::vector<float> bias;    // for whole panels, or empty
};

struct PackedWeights : Weights {
  using Weights::Weights;

  Gate gate;
  std::vector<Panels> parts;
  std::vector<std::shared_ptr<os::Mapping>> memory;
};

WeightsSummary summarize(std::span<const Projection> parts, Gate gate);

/// Lays weights one after another in large mappings, so that small ones get huge pages too.
class WeightPacker {
 public:
  std::unique_ptr<Weights> pack(std::span<const Projection> parts, Gate gate, Residence residence);

 private:
  std::byte* take(int64_t bytes);

  std::shared_ptr<os::Mapping> mapping_ = std::make_shared<os::Mapping>();
  int64_t used_ = 0;
};

}  // namespace foveal::cpu
