#include "backends/webgpu/queue.hpp"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstring>
#include <thread>
#include <utility>

#include "backends/gpu/strided.hpp"
#include "core/error.hpp"
#include "core/interrupt.hpp"

namespace foveal::webgpu {
namespace {

constexpr int64_t kPieceBytes = 64 << 20;  // of scratch, and of what is on its way in or out

int64_t size_of_buffer(const std::shared_ptr<WGPUBufferImpl>& buffer) {
  return buffer ? static_cast<int64_t>(wgpu().BufferGetSize(buffer.get())) : 0;
}

int64_t room_for(int64_t bytes) { return static_cast<int64_t>(std::bit_ceil<uint64_t>(bytes)); }

}  // namespace

Queue& Queue::get() {
  Gpu::get();
  static auto* const queue = new Queue;
  return *queue;
}

void Queue::begin() {
  while (!mutex_.try_lock_for(std::chrono::milliseconds(50))) InterruptScope::throw_if_requested();
  ++depth_;
}

void Queue::end() noexcept {
  if (--depth_ == 0) {
    end_pass();
    encoder_.reset();
    constants_.clear();
  }
  mutex_.unlock();
}

Binding Queue::constants(std::span<const uint32_t> words) {
  const int64_t size = round_up(4 * std::ssize(words) + 1, kBindingAlignment);
  if (constant_buffers_.empty() ||
      4 * std::ssize(constants_) + size > size_of_buffer(constant_buffers_.back())) {
    send_constants();
    const int64_t before = constant_buffers_.empty() ? 0 : size_of_buffer(constant_buffers_.back());
    constant_buffers_.push_back(Gpu::get().create_buffer(
        std::max(size, std::clamp<int64_t>(2 * before, 1 << 18, kPieceBytes)),
        WGPUBufferUsage_Uniform | WGPUBufferUsage_Storage | WGPUBufferUsage_CopyDst));
  }
  const int64_t first = 4 * std::ssize(constants_);
  constants_.insert(constants_.end(), words.begin(), words.end());
  constants_.resize((first + size) / 4);
  return {constant_buffers_.back().get(), {first, first + size}};
}

void Queue::send_constants() {
  if (constants_.empty()) return;
  wgpu().QueueWriteBuffer(Gpu::get().queue, constant_buffers_.back().get(), 0, constants_.data(),
                          4 * constants_.size());
  constants_.clear();
}

int64_t Queue::scratch_bytes() { return std::min(kPieceBytes, Gpu::get().binding_bytes); }

Array Queue::scratch(DType dtype, std::span<const int64_t> shape) {
  Tensor view(nullptr, dtype, shape);
  const int64_t bytes = gpu::bytes_of(view);
  if (bytes > kPieceBytes) return Gpu::get().allocate(dtype, shape);
  const auto idle = [](const Array& array) { return array.memory.use_count() == 1; };
  auto found = std::ranges::find_if(
      scratch_, [&](const Array& array) { return idle(array) && array.shape[0] >= bytes; });
  if (found == scratch_.end()) {  // which is in order of size
    if (auto small = std::ranges::find_if(scratch_, idle); small != scratch_.end()) {
      scratch_.erase(small);
    }
    const Array fresh = Gpu::get().allocate(DType::kUint8, std::array{room_for(bytes)});
    found =
        scratch_.insert(std::ranges::lower_bound(scratch_, fresh.shape, {}, &Array::shape), fresh);
  }
  view.data = found->data;
  view.device = Device::kWebGpu;
  return {view, found->memory};
}

WGPUCommandEncoder Queue::encoder_outside_pass() {
  end_pass();
  if (!encoder_) encoder_.reset(wgpu().DeviceCreateCommandEncoder(Gpu::get().device, nullptr));
  return encoder_.get();
}

void Queue::end_pass() {
  if (pass_) wgpu().ComputePassEncoderEnd(pass_.get());
  pass_.reset();
}

void Queue::dispatch(WGPUComputePipeline pipeline, WGPUBindGroup bindings, int64_t groups) {
  if (!pass_) pass_.reset(wgpu().CommandEncoderBeginComputePass(encoder_outside_pass(), nullptr));
  const int64_t rows = ceil_div(groups, Gpu::get().axis_groups);
  wgpu().ComputePassEncoderSetPipeline(pass_.get(), pipeline);
  wgpu().ComputePassEncoderSetBindGroup(pass_.get(), 0, bindings, 0, nullptr);
  wgpu().ComputePassEncoderDispatchWorkgroups(pass_.get(), ceil_div(groups, rows), rows, 1);
}

void Queue::copy(const Tensor& from, const Tensor& to) {
  const int64_t bytes = count_elements(from) * size_of(from.dtype);
  const Array between = scratch(DType::kInt32, {bytes / 4});
  wgpu().CommandEncoderCopyBufferToBuffer(encoder_outside_pass(), buffer_of(from),
                                          from.buffer_offset, buffer_of(between), 0, bytes);
  wgpu().CommandEncoderCopyBufferToBuffer(encoder_outside_pass(), buffer_of(between), 0,
                                          buffer_of(to), to.buffer_offset, bytes);
}

void Queue::clear(const Array& array) {
  wgpu().CommandEncoderClearBuffer(encoder_outside_pass(), buffer_of(array), 0,
                                   round_up(gpu::bytes_of(array), 4));
}

void Queue::submit() {
  send_constants();
  const Owned<WGPUCommandBufferImpl> commands(
      wgpu().CommandEncoderFinish(encoder_outside_pass(), nullptr), wgpu().CommandBufferRelease);
  encoder_.reset();
  if (!constant_buffers_.empty()) constant_buffers_ = {constant_buffers_.back()};
  Gpu::check();
  WGPUCommandBuffer only = commands.get();
  wgpu().QueueSubmit(Gpu::get().queue, 1, &only);
  multiplies_ = 0;
  ++submissions_;
}

void Queue::wait() {
  submit();
  // Signal handlers run from here, and their calls are no part of this one.
  const ScopeExit resuming([this, depth = std::exchange(depth_, 0)] { depth_ = depth; });
  const auto start = std::chrono::steady_clock::now();
  while (!wgpu().DevicePoll(Gpu::get().device, false, nullptr)) {
    InterruptScope::throw_if_requested();
    // Naps in proportion to the wait so far make it at most 3% longer.
    std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(
        (std::chrono::steady_clock::now() - start) / 32, std::chrono::milliseconds(10)));
  }
  written_bytes_ = 0;
  Gpu::check();
}

void Queue::write(std::span<const std::byte> bytes, WGPUBuffer buffer, int64_t offset) {
  for (int64_t done = 0; done < std::ssize(bytes); done += kPieceBytes) {
    const int64_t size = std::min(kPieceBytes, std::ssize(bytes) - done);
    if (written_bytes_ + size > kPieceBytes && !encoder_) wait();
    wgpu().QueueWriteBuffer(Gpu::get().queue, buffer, offset + done, &bytes[done], size);
    written_bytes_ += size;
    Gpu::check();
  }
}

void Queue::read(WGPUBuffer buffer, int64_t offset, std::span<std::byte> bytes) {
  if (bytes.empty()) return wait();
  Buffer staging = std::move(readback_);  // a signal handler that reads gets another
  for (int64_t done = 0; done < std::ssize(bytes); done += kPieceBytes) {
    const Range wanted =
        Range{done, std::min<int64_t>(done + kPieceBytes, std::ssize(bytes))}.shift(offset);
    const Range words = wanted.widen_to(4);
    if (size_of_buffer(staging) < words.size()) {
      staging = Gpu::get().create_buffer(room_for(words.size()),
                                         WGPUBufferUsage_MapRead | WGPUBufferUsage_CopyDst);
    }
    wgpu().CommandEncoderCopyBufferToBuffer(encoder_outside_pass(), buffer, words.begin,
                                            staging.get(), 0, words.size());
    wait();

    bool mapped = false;
    const auto note = [](WGPUMapAsyncStatus status, WGPUStringView, void* flag, void*) {
      *static_cast<bool*>(flag) = status == WGPUMapAsyncStatus_Success;
    };
    wgpu().BufferMapAsync(
        staging.get(), WGPUMapMode_Read, 0, words.size(),
        {.mode = WGPUCallbackMode_AllowSpontaneous, .callback = note, .userdata1 = &mapped});
    wgpu().DevicePoll(Gpu::get().device, true, nullptr);
    Gpu::check();
    if (!mapped) fail(ErrorCode::kUnavailable, "the WebGPU device gave no result");
    const auto* result = static_cast<const std::byte*>(
        wgpu().BufferGetConstMappedRange(staging.get(), 0, words.size()));
    std::memcpy(&bytes[done], result + (wanted.begin - words.begin), wanted.size());
    wgpu().BufferUnmap(staging.get());
  }
  readback_ = std::move(staging);
}

}  // namespace foveal::webgpu
