// wgpu-native, loaded at first use, so that foveal runs where it is absent.
#pragma once

#include <webgpu.h>
#include <wgpu.h>

#include <memory>
#include <string>
#include <string_view>

#include "foveal/export.h"

// Of these, only DevicePoll and DeviceCreateShaderModuleTrusted are outside the standard.
// clang-format off
#define FOVEAL_WGPU_FUNCTIONS(F) \
  F(CreateInstance) F(InstanceRequestAdapter) F(InstanceRelease) \
  F(AdapterGetInfo) F(AdapterInfoFreeMembers) F(AdapterGetLimits) F(AdapterHasFeature) \
  F(AdapterRequestDevice) F(AdapterRelease) \
  F(DeviceGetLimits) F(DeviceGetQueue) F(DevicePoll) F(DeviceDestroy) F(DeviceCreateBuffer) \
  F(DeviceCreateShaderModule) F(DeviceCreateBindGroupLayout) F(DeviceCreatePipelineLayout) \
  F(DeviceCreateComputePipeline) F(DeviceCreateBindGroup) F(DeviceCreateCommandEncoder) \
  F(BufferGetSize) F(BufferMapAsync) F(BufferGetConstMappedRange) F(BufferUnmap) F(BufferRelease) \
  F(ShaderModuleRelease) F(BindGroupLayoutRelease) F(PipelineLayoutRelease) \
  F(ComputePipelineRelease) F(BindGroupRelease) \
  F(CommandEncoderBeginComputePass) F(CommandEncoderClearBuffer) \
  F(CommandEncoderCopyBufferToBuffer) F(CommandEncoderFinish) F(CommandEncoderRelease) \
  F(ComputePassEncoderSetPipeline) F(ComputePassEncoderSetBindGroup) \
  F(ComputePassEncoderDispatchWorkgroups) F(ComputePassEncoderEnd) F(ComputePassEncoderRelease) \
  F(CommandBufferRelease) F(QueueWriteBuffer) F(QueueSubmit) F(DeviceCreateShaderModuleTrusted)
// clang-format on

namespace foveal::webgpu {

struct Api {
#define FOVEAL_DECLARE(name) decltype(&wgpu##name) name;  // NOLINT(bugprone-macro-parentheses)
  FOVEAL_WGPU_FUNCTIONS(FOVEAL_DECLARE)
#undef FOVEAL_DECLARE
};

FOVEAL_INTERNAL const Api& wgpu();

/// Counts if it comes before the first use. FOVEAL_WGPU_LIBRARY overrules it.
void load_from(std::string path);

template <class Object>
using Owned = std::unique_ptr<Object, void (*)(Object*)>;

inline WGPUStringView view_of(std::string_view text) { return {text.data(), text.size()}; }
inline std::string text_of(WGPUStringView view) {
  if (view.data == nullptr) return {};
  return view.length == WGPU_STRLEN ? std::string(view.data) : std::string(view.data, view.length);
}

}  // namespace foveal::webgpu
