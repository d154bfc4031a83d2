#pragma once

#include <mutex>
#include <vector>

#include "backends/webgpu/gpu.hpp"
#include "core/scope_exit.hpp"

namespace foveal::webgpu {

struct Binding {
  WGPUBuffer buffer = nullptr;
  Range bytes;
};

/// Records the device's work and submits it. All but get(), begin() and run() need it held.
class FOVEAL_INTERNAL Queue {
 public:
  static Queue& get();

  /// A thread holds the queue between these two, which nest. The last end() drops what was
  /// recorded and not submitted, so an error leaves no op half done.
  void begin();
  void end() noexcept;

  /// Runs `record`, and submits its work unless the queue was held already.
  template <class Record>
  static void run(const Record& record) {
    Queue& queue = get();
    queue.begin();
    const ScopeExit ending([&] { queue.end(); });
    record();
    queue.submit_unless_held();
  }

  /// Copies words to the device, for the work that is being recorded.
  Binding constants(std::span<const uint32_t> words);
  /// An array with a buffer of its own, which holds anything, and is lent again once it is let go.
  Array scratch(DType dtype, std::span<const int64_t> shape);
  Array scratch(DType dtype, std::initializer_list<int64_t> shape) {
    return scratch(dtype, std::span(shape));
  }
  /// What one scratch array should stay within.
  static int64_t scratch_bytes();

  void dispatch(WGPUComputePipeline pipeline, WGPUBindGroup bindings, int64_t groups);
  void clear(const Array& array);
  /// Of contiguous tensors, in whole words. They may share a buffer.
  void copy(const Tensor& from, const Tensor& to);
  /// Takes effect before the work that is recorded and not yet submitted. Whole words only.
  void write(std::span<const std::byte> bytes, WGPUBuffer buffer, int64_t offset);
  /// These two submit first, and can be interrupted.
  void read(WGPUBuffer buffer, int64_t offset, std::span<std::byte> bytes);
  void wait();

  void submit();
  /// What is recorded, if anything, unless an outer call such as a model's step holds the queue.
  void submit_unless_held() {
    if (depth_ == 1 && encoder_) submit();
  }
  /// Counts the work just recorded, and submits once there is enough, even within a step. No
  /// constants() from before may be used after.
  void pace(double multiplies) {
    multiplies_ += multiplies;
    if (multiplies_ >= Gpu::get().most_multiplies) submit();
  }
  int64_t submissions() const { return submissions_; }

 private:
  using Buffer = std::shared_ptr<WGPUBufferImpl>;

  WGPUCommandEncoder encoder_outside_pass();
  void end_pass();
  void send_constants();

  std::recursive_timed_mutex mutex_;
  int depth_ = 0;
  Owned<WGPUCommandEncoderImpl> encoder_{nullptr, wgpu().CommandEncoderRelease};
  Owned<WGPUComputePassEncoderImpl> pass_{nullptr, wgpu().ComputePassEncoderRelease};
  std::vector<uint32_t> constants_;       // bound for the last of constant_buffers_
  std::vector<Buffer> constant_buffers_;  // that the recorded work uses
  std::vector<Array> scratch_;
  Buffer readback_;
  int64_t written_bytes_ = 0;  // that wgpu still holds a copy of
  double multiplies_ = 0;      // that are recorded
  int64_t submissions_ = 0;
};

}  // namespace foveal::webgpu
