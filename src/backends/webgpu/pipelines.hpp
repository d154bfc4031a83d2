// Shaders are put together from files and specialized by constants, and each is compiled once.
#pragma once

#include <vector>

#include "backends/webgpu/api.hpp"
#include "foveal/tensor.hpp"

namespace foveal::webgpu {

/// See reader.wgsl.
struct Operand {
  std::string name;
  DType dtype = DType::kFloat32;
  bool packed = false;
  bool written = false;
  bool writable = false;

  bool operator==(const Operand&) const = default;
};

/// Binding 0 is `given`, 1 is `table`, and the operands follow.
struct Shader {
  std::string files;
  int threads = 0;
  int team = 0;
  std::string constants;
  std::string fields;
  std::vector<Operand> operands;

  bool operator==(const Shader&) const = default;
};

struct Pipeline {
  Owned<WGPUBindGroupLayoutImpl> layout;
  Owned<WGPUComputePipelineImpl> pipeline;
};

/// The queue must be held.
const Pipeline& pipeline_for(const Shader& shader);

/// The file shaders/`name`.wgsl, which the build embeds.
std::string_view shader_file(std::string_view name);

}  // namespace foveal::webgpu
