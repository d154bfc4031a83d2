#pragma once

#include "backends/cpu/matmul/products.hpp"

namespace foveal::cpu {

/// Groups tokens by the experts that they choose, so that each expert is read once.
class ExpertMixer {
 public:
  explicit ExpertMixer(Products& products) : products_(products) {}

  void add(const Tensor& x, const Tensor& logits, const Experts& experts, const Tensor& out);

 private:
  struct Choice {
    int64_t expert;
    float weight;
    int64_t row;  // among the choices of experts that are held, in their order
  };

  static void route(const float* logits, int64_t count, const Routing& routing, float* scratch,
                    Choice* choices);
  void group(const Experts& experts);
  void start_products(const WeightsList& weights, float* out);

  Products& products_;
  std::vector<Choice> choices_;  // [token][rank]
  std::vector<Range> rows_;      // of each expert that is held
  std::vector<int64_t> tokens_;  // of each row
  ScratchMemory scratch_;
};

}  // namespace foveal::cpu
