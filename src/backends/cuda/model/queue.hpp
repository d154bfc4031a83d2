// Records a step, and runs it when its result is read.
//
// What differs from one step of decoding to the next is data, which goes up first. Scratch has the
// same addresses each time. So the launches are the same bytes, by which their graph is found.
#pragma once

#include <cstring>
#include <list>
#include <span>
#include <vector>

#include "backends/cuda/model/kernels.hpp"
#include "backends/cuda/runtime.hpp"
#include "core/tensor.hpp"

namespace foveal::cuda {

class Queue {
 public:
  /// With any contents. It lasts no longer than the queue.
  std::shared_ptr<void> allocate(int64_t bytes);
  /// At once, outside the recording.
  void upload(std::span<const std::byte> bytes, void* device);
  int device() const { return device_; }

  template <auto kRun, class Arguments>
  void add(const Arguments& arguments) {
    const Command command = [](const std::byte* bytes, void* stream) {
      Arguments own;
      std::memcpy(&own, bytes, sizeof(own));
      kRun(own, stream);
      return sizeof(own);
    };
    add_waiting_moves();
    append(command);
    append(arguments);
  }
  /// Independent ones wait for more of their kind, with which they share a launch.
  void add_move(const MoveArguments& move, bool independent);

  /// A copy on the device, which lasts for the step.
  const void* send(std::span<const std::byte> bytes);
  /// Scratch lasts until the next op begins.
  void begin_op() { scratch_.clear(); }
  void* scratch(int64_t bytes) { return scratch_.take(*this, bytes).data(); }
  Tensor scratch(DType dtype, std::initializer_list<int64_t> shape);

  /// Runs what was recorded, and gives a copy of `result` that lasts until the next call.
  std::span<float> finish(const Tensor& result);
  void discard();

 private:
  /// Gives the size of its arguments.
  using Command = size_t (*)(const std::byte* arguments, void* stream);

  /// Gives the same addresses for the same requests, once it has grown.
  class Arena {
   public:
    std::span<std::byte> take(Queue& queue, int64_t bytes);
    int64_t block() const { return block_; }
    void clear() { block_ = used_ = 0; }

   private:
    std::vector<std::pair<std::shared_ptr<void>, int64_t>> blocks_;  // and their sizes
    int64_t block_ = 0;
    int64_t used_ = 0;
  };

  /// The data for one block of the arena.
  struct Parcel {
    int64_t block;
    std::byte* device;
    std::vector<std::byte> bytes;
  };

  struct Known {
    std::vector<std::byte> commands;
    int repeats = 0;
    std::shared_ptr<void> graph;
  };

  template <class T>
  void append(const T& value) {
    const auto* bytes = reinterpret_cast<const std::byte*>(&value);
    commands_.insert(commands_.end(), bytes, bytes + sizeof(value));
  }
  void add_waiting_moves();
  void launch_each() const;
  void launch();

  int device_ = current_device();
  std::shared_ptr<void> stream_ = make_stream();
  Arena scratch_, data_;
  std::vector<Parcel> parcels_;
  std::vector<std::byte> commands_;
  MovesArguments moves_{};
  int waiting_moves_ = 0;
  std::list<Known> known_;  // the latest first
  std::shared_ptr<void> result_;
  int64_t result_bytes_ = 0;
};

}  // namespace foveal::cuda
