#pragma once

#include "backends/cpu/gemm/gemm.hpp"

namespace foveal::cpu {

/// Groups tokens by the experts that they choose, so that each expert is read once.
class MoeLayer {
 public:
  explicit MoeLayer(Gemm& gemm) : gemm_(gemm) {}

  void add(const Tensor& x, const Tensor& logits, const Experts& experts, const Tensor& out);

 private:
  struct Choice {
    int64_t expert;
    float weight;
    int64_t row;  // among the choices of experts that are held, in their order
  };

  static void route(const float* logits, int64_t count, const Routing& routing,
                    const int32_t* fixed, float* scratch, Choice* choices);
  void group(const Experts& experts);
  void start_gemm(const WeightsList& weights, float* out);

  Gemm& gemm_;
  std::vector<Choice> choices_;  // [token][rank]
  std::vector<Range> rows_;      // of each expert that is held
  std::vector<int64_t> tokens_;  // of each row
  ScratchMemory scratch_;
};

}  // namespace foveal::cpu
