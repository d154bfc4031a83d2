#include "backends/webgpu/gpu.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <optional>
#include <utility>
#include <vector>

#include "core/error.hpp"
#include "core/os/process.hpp"

namespace foveal::webgpu {
namespace {

std::atomic<bool> lost = false;
bool forked = false;
thread_local std::optional<Error> reported;

void on_error(const WGPUDevice* /*device*/, WGPUErrorType type, WGPUStringView message, void* /*a*/,
              void* /*b*/) {
  if (reported) return;  // the others follow from the first
  // wgpu-native counts a buffer that it cannot allocate as a validation error.
  if (type == WGPUErrorType_OutOfMemory ||
      text_of(message).find("Not enough memory") != std::string::npos) {
    reported.emplace(ErrorCode::kOutOfMemory, "the WebGPU device is out of memory");
  } else {
    reported.emplace(ErrorCode::kInvalidArgument, "WebGPU refused a call: " + text_of(message));
  }
}

void on_loss(const WGPUDevice* /*device*/, WGPUDeviceLostReason /*reason*/,
             WGPUStringView /*message*/, void* /*a*/, void* /*b*/) {
  lost = true;
}

/// wgpu-native answers a request before it returns.
template <class Handle>
struct Answer {
  template <class Status>
  static void take(Status /*status*/, Handle handle, WGPUStringView message, void* answer,
                   void* /*unused*/) {
    *static_cast<Answer*>(answer) = {handle, text_of(message)};
  }

  Handle handle = nullptr;
  std::string message;
};

Owned<WGPUAdapterImpl> find_adapter() {
  WGPUInstanceExtras extras{.chain = {.sType = static_cast<WGPUSType>(WGPUSType_InstanceExtras)}};
  extras.backends = WGPUInstanceBackend_Primary;     // Vulkan, Metal and Direct3D 12, but no OpenGL
  extras.flags = WGPUInstanceFlag_DiscardHalLabels;  // and so no debugging layers
  const WGPUInstanceDescriptor descriptor{.nextInChain = &extras.chain};
  const Owned<WGPUInstanceImpl> instance(wgpu().CreateInstance(&descriptor),
                                         wgpu().InstanceRelease);

  const WGPURequestAdapterOptions options{.featureLevel = WGPUFeatureLevel_Core,
                                          .powerPreference = WGPUPowerPreference_HighPerformance};
  Answer<WGPUAdapter> answer;
  wgpu().InstanceRequestAdapter(instance.get(), &options,
                                {.mode = WGPUCallbackMode_AllowSpontaneous,
                                 .callback = Answer<WGPUAdapter>::take,
                                 .userdata1 = &answer});
  if (answer.handle == nullptr) {
    fail(ErrorCode::kUnavailable,
         "there is no WebGPU adapter: no Vulkan, Metal or Direct3D 12 driver found a device");
  }
  return {answer.handle, wgpu().AdapterRelease};
}

std::string describe(WGPUAdapter adapter) {
  WGPUAdapterInfo info{.adapterType = WGPUAdapterType_Unknown};
  wgpu().AdapterGetInfo(adapter, &info);
  std::string name = text_of(info.device);
  if (info.adapterType == WGPUAdapterType_CPU) name += ", in software";
  wgpu().AdapterInfoFreeMembers(info);
  return name;
}

/// WebGPU does not tell. Elsewhere than on Vulkan, wgpu may spell the instruction out.
bool has_native_byte_dots(WGPUAdapter adapter) {
  WGPUAdapterInfo info{.adapterType = WGPUAdapterType_Unknown};
  wgpu().AdapterGetInfo(adapter, &info);
  const bool vulkan = info.backendType == WGPUBackendType_Vulkan;
  wgpu().AdapterInfoFreeMembers(info);
  return vulkan;
}

bool baseline_wanted() {
  const char* setting = std::getenv("FOVEAL_WEBGPU");
  const std::string_view name = setting == nullptr || *setting == 0 ? "full" : setting;
  require(name == "full" || name == "baseline", "FOVEAL_WEBGPU is '", name,
          "', but must be full or baseline");
  return name == "baseline";
}

}  // namespace

Gpu::Gpu() {
  const bool baseline = baseline_wanted();
  const Owned<WGPUAdapterImpl> adapter = find_adapter();
  name = describe(adapter.get());

  std::vector<WGPUFeatureName> features;
  const auto ask_for = [&](auto feature) {
    const auto known = static_cast<WGPUFeatureName>(feature);
    if (baseline || !wgpu().AdapterHasFeature(adapter.get(), known)) return false;
    features.push_back(known);
    return true;
  };
  has_subgroups = ask_for(WGPUNativeFeature_Subgroup);
  has_float16 = ask_for(WGPUFeatureName_ShaderF16);
  has_byte_dots = !baseline && has_native_byte_dots(adapter.get());
  checks_bounds = baseline;

  WGPULimits limits{};
  wgpu().AdapterGetLimits(adapter.get(), &limits);
  if (baseline) {
    limits.maxBufferSize = 256 << 20;
    limits.maxStorageBufferBindingSize = 128 << 20;
    limits.maxStorageBuffersPerShaderStage = 8;
    limits.maxComputeWorkgroupStorageSize = 16 << 10;
    limits.maxComputeInvocationsPerWorkgroup = limits.maxComputeWorkgroupSizeX = 256;
    limits.maxComputeWorkgroupsPerDimension = 65535;
    limits.minStorageBufferOffsetAlignment = limits.minUniformBufferOffsetAlignment = 256;
  }
  const WGPUDeviceDescriptor descriptor{
      .requiredFeatureCount = features.size(),
      .requiredFeatures = features.data(),
      .requiredLimits = &limits,
      .deviceLostCallbackInfo = {.mode = WGPUCallbackMode_AllowSpontaneous, .callback = on_loss},
      .uncapturedErrorCallbackInfo = {.callback = on_error}};
  Answer<WGPUDevice> answer;
  wgpu().AdapterRequestDevice(adapter.get(), &descriptor,
                              {.mode = WGPUCallbackMode_AllowSpontaneous,
                               .callback = Answer<WGPUDevice>::take,
                               .userdata1 = &answer});
  if (answer.handle == nullptr) {
    fail(ErrorCode::kUnavailable, "cannot open the WebGPU adapter ", name, ": ", answer.message);
  }
  device = answer.handle;
  queue = wgpu().DeviceGetQueue(device);

  wgpu().DeviceGetLimits(device, &limits);
  const auto whole = [](uint64_t bytes, uint64_t most) {
    return round_down(static_cast<int64_t>(std::min(bytes, most)), kBindingAlignment);
  };
  buffer_bytes = whole(limits.maxBufferSize, INT64_MAX);
  // Shaders count places in 32 bits.
  binding_bytes =
      whole(std::min(limits.maxStorageBufferBindingSize, limits.maxBufferSize), INT32_MAX);
  workgroup_bytes = limits.maxComputeWorkgroupStorageSize;
  axis_groups = limits.maxComputeWorkgroupsPerDimension;
  os::on_fork_in_child([] { forked = true; });
}

Gpu& Gpu::get() {
  // Never destroyed: a daemon thread may still be in a call when the process exits.
  static auto* const gpu = new Gpu;
  if (forked) {
    fail(ErrorCode::kUnavailable,
         "a WebGPU device does not survive a fork; start the process with spawn instead");
  }
  if (lost) {
    fail(ErrorCode::kUnavailable,
         "the WebGPU device was lost, with all arrays on it; the process must start again");
  }
  return *gpu;
}

void Gpu::check() {
  const std::optional<Error> error = std::exchange(reported, std::nullopt);
  get();
  if (error) fail(error->code(), error->what());
}

std::shared_ptr<WGPUBufferImpl> Gpu::create_buffer(int64_t bytes, WGPUBufferUsage usage) const {
  if (bytes > buffer_bytes) {
    fail(ErrorCode::kOutOfMemory, "an array of ", bytes, " bytes is larger than the ", buffer_bytes,
         " that one buffer can have on ", name);
  }
  const WGPUBufferDescriptor descriptor{
      .usage = usage, .size = static_cast<uint64_t>(round_up(std::max<int64_t>(bytes, 1), 16))};
  std::shared_ptr<WGPUBufferImpl> buffer(
      wgpu().DeviceCreateBuffer(device, &descriptor), [](WGPUBuffer owned) {
        if (!forked) wgpu().BufferRelease(owned);  // which would free the parent's memory
      });
  check();
  return buffer;
}

Array Gpu::allocate(DType dtype, std::span<const int64_t> shape) const {
  Tensor view(nullptr, dtype, shape);
  const int64_t elements = std::min(count_elements(view), INT64_MAX / 8);
  auto buffer =
      create_buffer(elements * size_of(dtype),
                    WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst);
  view.data = buffer.get();
  view.device = Device::kWebGpu;
  return {view, std::move(buffer)};
}

}  // namespace foveal::webgpu
