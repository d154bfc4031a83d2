#include "model/loader.hpp"

#include "core/dtype.hpp"

namespace foveal {

Norm Loader::norm(const std::string& name, int64_t size, double epsilon) {
  const Tensor stored = tensors_.get(name + ".weight", {size});
  Norm norm{backend_.allocate(DType::kFloat32, {size}), static_cast<float>(epsilon)};
  backend_.write(stored, norm.gain);
  return norm;
}

std::shared_ptr<Weights> Loader::weights(int64_t inputs, const std::vector<Part>& parts,
                                         Fusion fusion) {
  std::vector<Projection> projections;
  for (const Part& part : parts) {
    Projection& projection = projections.emplace_back();
    projection.weight = tensors_.get(part.name + ".weight", {part.outputs, inputs});
    if (part.biased) projection.bias = tensors_.get(part.name + ".bias", {part.outputs});
    if (projection.weight.dtype != projections[0].weight.dtype) {
      fail(ErrorCode::kBadFile, part.name, ".weight has type ", projection.weight.dtype,
           ", but needs that of ", parts[0].name, ".weight, ", projections[0].weight.dtype);
    }
  }
  std::shared_ptr<Weights> packed = backend_.pack(projections, fusion);
  for (const Part& part : parts) tensors_.release(part.name + ".weight");
  return packed;
}

}  // namespace foveal
