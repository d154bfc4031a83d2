#pragma once

#include "backends/cuda/model/weights.hpp"

namespace foveal::cuda {

/// Chooses a kernel for each GEMM, and prepares its input.
class Gemm {
 public:
  Gemm(Queue& queue, bool deterministic) : queue_(queue), deterministic_(deterministic) {}

  void project(const Tensor& x, const Norm& norm, const Weights& weights, const Tensor& out,
               bool add);
  void project_heads(const Tensor& x, Members weights, const Tensor& out);
  void add_experts(const Tensor& x, const Tensor& logits, const Experts& experts,
                   const Tensor& out);

 private:
  enum class Kernel { kDirect, kTiled, kDense };

  struct GemmCall {
    Tensor x, out;
    const DeviceWeights& first;
    Members members;
    Kernel kernel;
    const Norm* norm = nullptr;
    bool add = false;
    int64_t most_rows = x.shape[0];  // of a job
  };

  /// `arguments` has the jobs.
  void multiply(const GemmCall& call, GemmArguments arguments);
  /// Gives x, and leaves in `gemv` any norm that is still to be applied.
  View prepare(const GemmCall& call, GemvArguments& gemv);
  /// Parts of one format share a launch.
  void multiply_direct(GemvArguments gemv, std::span<const GemmArguments> parts, bool gated);
  void multiply_dense(GemmArguments arguments, void* workspace);
  Kernel kernel_for(bool many_rows) const {
    return deterministic_ || many_rows ? Kernel::kTiled : Kernel::kDirect;
  }
  static int job_rows(Kernel kernel) {
    return kernel == Kernel::kDirect ? kDirectRows : kTiledRows;
  }

  Queue& queue_;
  bool deterministic_;
  std::shared_ptr<void> dense_library_;
};

}  // namespace foveal::cuda
