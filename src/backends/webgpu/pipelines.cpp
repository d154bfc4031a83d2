#include "backends/webgpu/pipelines.hpp"

#include <sstream>
#include <unordered_map>

#include "backends/webgpu/gpu.hpp"

namespace foveal::webgpu {
namespace {

/// The binding, and the two functions that reader.wgsl and writer.wgsl are written on.
std::string operand_source(const Operand& operand, size_t binding) {
  const int64_t bytes = size_of(operand.dtype);
  const int64_t words = operand.packed ? bytes : 1;
  const bool atomic = operand.written && !operand.packed && bytes < 4;
  const auto by_kind = [&](const char* four, const char* two, const char* one, const char* shared) {
    return words == 4 ? four : words == 2 ? two : atomic ? shared : one;
  };
  // Where bounds are checked, a thread that has strayed spoils all it writes, so that tests notice.
  const char* check = Gpu::get().checks_bounds ? "strayed |= at >= arrayLength(&NAME_); " : "";
  std::ostringstream source;
  source << std::boolalpha << "const NAME_TYPE = " << static_cast<int>(operand.dtype) << "u;\n"
         << "const NAME_WIDTH = " << 8 * bytes << "u;\n"
         << "const NAME_PACKED = " << operand.packed << ";\n"
         << "@group(0) @binding(" << binding << ") var<storage, "
         << (operand.writable ? "read_write" : "read") << "> NAME_: array<"
         << by_kind("vec4u", "vec2u", "u32", "atomic<u32>") << ">;\n"
         << "fn NAME_load(at: u32) -> vec4u { " << check << "return vec4u("
         << by_kind("NAME_[at]", "NAME_[at], 0u, 0u", "NAME_[at]", "atomicLoad(&NAME_[at])")
         << "); }\n"
         << shader_file("reader");
  if (operand.written) {
    source << "fn NAME_put(at: u32, wanted: vec4u, mask: u32) { " << check
           << "let words = select(wanted, vec4u(mask), strayed); "
           << by_kind("NAME_[at] = words;", "NAME_[at] = words.xy;", "NAME_[at] = words.x;",
                      "atomicAnd(&NAME_[at], ~mask); atomicOr(&NAME_[at], words.x);")
           << " }\n"
           << shader_file("writer");
  }
  std::string text = source.str();
  for (size_t at = 0; (at = text.find("NAME", at)) != std::string::npos;) {
    text.replace(at, 4, operand.name);
  }
  return text;
}

std::string source_of(const Shader& shader) {
  const Gpu& gpu = Gpu::get();
  std::ostringstream source;
  source << (gpu.has_float16 ? "enable f16;\n" : "") << shader.constants
         << "const THREADS = " << shader.threads << "u;\n"
         << "struct Given { " << shader.fields << "}\n"
         << "@group(0) @binding(0) var<uniform> given: Given;\n"
         << "@group(0) @binding(1) var<storage, read> table: array<u32>;\n"
         << (gpu.checks_bounds ? "var<private> strayed: bool;\n" : "const strayed = false;\n")
         << shader_file("numbers")
         << shader_file(shader.team > 0 && gpu.has_subgroups ? "subgroup_entry" : "entry");
  if (shader.team > 0) source << "const TEAM = " << shader.team << "u;\n" << shader_file("team");
  for (size_t index = 0; index < shader.operands.size(); ++index) {
    source << operand_source(shader.operands[index], 2 + index);
  }
  std::istringstream files(shader.files);
  for (std::string name; files >> name;) source << shader_file(name);
  return source.str();
}

Owned<WGPUBindGroupLayoutImpl> layout_of(const Shader& shader) {
  std::vector<WGPUBindGroupLayoutEntry> entries;
  const auto add = [&](WGPUBufferBindingType type) {
    entries.push_back({.binding = static_cast<uint32_t>(entries.size()),
                       .visibility = WGPUShaderStage_Compute,
                       .buffer = {.type = type}});
  };
  add(WGPUBufferBindingType_Uniform);
  add(WGPUBufferBindingType_ReadOnlyStorage);
  for (const Operand& operand : shader.operands) {
    add(operand.writable ? WGPUBufferBindingType_Storage : WGPUBufferBindingType_ReadOnlyStorage);
  }
  const WGPUBindGroupLayoutDescriptor descriptor{.entryCount = entries.size(),
                                                 .entries = entries.data()};
  return {wgpu().DeviceCreateBindGroupLayout(Gpu::get().device, &descriptor),
          wgpu().BindGroupLayoutRelease};
}

Pipeline compile(const Shader& shader) {
  WGPUDevice device = Gpu::get().device;
  const std::string text = source_of(shader);
  WGPUShaderSourceWGSL source{{.sType = WGPUSType_ShaderSourceWGSL}, view_of(text)};
  const WGPUShaderModuleDescriptor code{.nextInChain = &source.chain};
  const Owned<WGPUShaderModuleImpl> module(
      Gpu::get().checks_bounds
          ? wgpu().DeviceCreateShaderModule(device, &code)
          : wgpu().DeviceCreateShaderModuleTrusted(device, &code, WGPUShaderRuntimeChecks_None),
      wgpu().ShaderModuleRelease);

  Owned<WGPUBindGroupLayoutImpl> bindings = layout_of(shader);
  WGPUBindGroupLayout only = bindings.get();
  const WGPUPipelineLayoutDescriptor groups{.bindGroupLayoutCount = 1, .bindGroupLayouts = &only};
  const Owned<WGPUPipelineLayoutImpl> layout(wgpu().DeviceCreatePipelineLayout(device, &groups),
                                             wgpu().PipelineLayoutRelease);
  Gpu::check();

  const WGPUComputePipelineDescriptor descriptor{
      .layout = layout.get(), .compute = {.module = module.get(), .entryPoint = view_of("main")}};
  Pipeline pipeline{
      std::move(bindings),
      {wgpu().DeviceCreateComputePipeline(device, &descriptor), wgpu().ComputePipelineRelease}};
  Gpu::check();
  return pipeline;
}

struct Hash {
  size_t operator()(const Shader& shader) const {
    size_t hash = std::hash<std::string>()(shader.constants) + shader.files.size();
    for (const Operand& operand : shader.operands) {
      hash = 31 * hash + 2 * static_cast<size_t>(operand.dtype) + operand.packed;
    }
    return hash;
  }
};

}  // namespace

const Pipeline& pipeline_for(const Shader& shader) {
  static auto& known = *new std::unordered_map<Shader, Pipeline, Hash>;
  const auto found = known.find(shader);
  return found != known.end() ? found->second
                              : known.emplace(shader, compile(shader)).first->second;
}

}  // namespace foveal::webgpu
