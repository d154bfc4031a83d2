// In place of cuBLASLt.
#include <numeric>

#include "backends/cuda/elements.cuh"
#include "backends/cuda/model/kernels.hpp"

namespace foveal::cuda {

std::shared_ptr<void> open_dense_library() { return {}; }

void run_dense(const DenseArguments& arguments, void* /*stream*/) {
  submit([given = arguments] {
    const auto floats = [&](const void* matrix, int64_t rows) {
      auto* bytes = static_cast<std::byte*>(const_cast<void*>(matrix));
      std::vector<float> values(rows * given.inputs);
      for (int64_t index = 0; float& value : values) {
        value = read(given.dtype, bytes + index++ * size_of(given.dtype));
      }
      return values;
    };
    const std::vector<float> x = floats(given.x, given.rows);
    const std::vector<float> weights = floats(given.weights, given.outputs);
    for (int64_t index = 0; index < int64_t{given.rows} * given.outputs; ++index) {
      const auto row = x.begin() + index / given.outputs * given.inputs;
      given.sums[index] = std::inner_product(
          row, row + given.inputs, weights.begin() + index % given.outputs * given.inputs, 0.0F);
    }
  });
}

}  // namespace foveal::cuda
