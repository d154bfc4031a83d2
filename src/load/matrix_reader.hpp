#pragma once

#include "load/loader.hpp"

namespace foveal {

/// Finds and checks the tensors that make up one matrix. Beside `module`.weight there may be:
///
///   GPTQ, AWQ             module.scales, .qzeros, .g_idx
///   MLX                   module.scales, .biases
///   compressed-tensors    module.weight_scale, _zero_point, _g_idx, _global_scale
///   ModelOpt              module.weight_scale, _scale_2
///   float8                module.weight_scale or _scale_inv
///   GGUF                  module.scale
///
/// gpt-oss has `name`_blocks and `name`_scales. Bits and groups follow from the shapes.
class MatrixReader {
 public:
  /// The matrix is the last two axes of `shape`, at `index` of any before them.
  MatrixReader(Loader& loader, std::string name, std::vector<int64_t> shape, int64_t index);

  StoredMatrix read(Packing packing);

 private:
  void read_whole(const StoredTensor& weights);
  void read_gptq_or_awq(Packing packing);
  void read_by_output(const StoredTensor& codes);
  void read_gpt_oss();
  void choose_affine_format(const StoredTensor& scales, bool symmetric);
  void read_order(const std::string& name, int64_t group);
  float read_factor(const std::string& name);

  /// Checks that the tensor ends in these axes, whose entries have `bits`.
  Field field(const StoredTensor& tensor, const std::vector<int64_t>& axes, int bits) const;
  /// Scales or offsets [outputs, groups], or the other way round, with tiles as their shape
  /// implies.
  Field tiled(const StoredTensor& tensor, bool transposed = false) const;
  /// The first of these that is there.
  std::string first_of(std::initializer_list<std::string> names) const;

  Loader& loader_;
  const std::string name_, module_;
  const std::vector<int64_t> stack_;
  const int64_t index_;
  StoredMatrix matrix_;
};

}  // namespace foveal
