#include "backends/cuda/model/queue.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace foveal::cuda {
namespace {

constexpr int64_t kAlignment = 256;     // as cuBLASLt likes
constexpr size_t kMostKnown = 256;      // a step has one for each layer whose experts are offloaded
constexpr int kRepeatsBeforeGraph = 2;  // making one takes as long as a few steps

}  // namespace

std::span<std::byte> Queue::Arena::take(Queue& queue, int64_t bytes) {
  bytes = round_up(bytes, kAlignment);
  for (; block_ < std::ssize(blocks_) && used_ + bytes > blocks_[block_].second; used_ = 0)
    ++block_;
  if (block_ == std::ssize(blocks_)) {
    const int64_t size = std::max(bytes, blocks_.empty() ? 1 << 20 : blocks_.back().second * 3 / 2);
    blocks_.emplace_back(queue.allocate(size), size);
  }
  auto* first = static_cast<std::byte*>(blocks_[block_].first.get());
  return {first + std::exchange(used_, used_ + bytes), static_cast<size_t>(bytes)};
}

std::shared_ptr<void> Queue::allocate(int64_t bytes) {
  const DeviceScope scope(device_);
  return borrow(bytes, stream_.get());
}

void Queue::upload(std::span<const std::byte> bytes, void* device) {
  const DeviceScope scope(device_);
  queue_copy(device, bytes.data(), std::ssize(bytes), stream_.get());
}

const void* Queue::send(std::span<const std::byte> bytes) {
  // In powers of two, so that a list that grows seldom moves those after it.
  const std::span room = data_.take(*this, static_cast<int64_t>(std::bit_ceil(bytes.size())));
  if (parcels_.empty() || parcels_.back().block != data_.block()) {
    parcels_.push_back({data_.block(), room.data()});
  }
  std::vector<std::byte>& parcel = parcels_.back().bytes;
  parcel.insert(parcel.end(), bytes.begin(), bytes.end());
  parcel.resize(parcel.size() + room.size() - bytes.size());
  return room.data();
}

Tensor Queue::scratch(DType dtype, std::initializer_list<int64_t> shape) {
  Tensor tensor(nullptr, dtype, shape);
  tensor.data = scratch(count_elements(tensor) * size_of(dtype));
  tensor.device = Device::kCuda;
  return tensor;
}

void Queue::add_move(const MoveArguments& move, bool independent) {
  if (!independent) add_waiting_moves();
  moves_.moves[waiting_moves_++] = move;
  if (!independent || waiting_moves_ == MovesArguments::kMost) add_waiting_moves();
}

void Queue::add_waiting_moves() {
  if (std::exchange(waiting_moves_, 0) > 0) add<run_moves>(std::exchange(moves_, {}));
}

void Queue::launch_each() const {
  for (size_t place = 0; place < commands_.size();) {
    Command command = nullptr;
    std::memcpy(static_cast<void*>(&command), &commands_[place], sizeof(command));
    place += sizeof(command);
    place += command(&commands_[place], stream_.get());
  }
}

void Queue::launch() {
  add_waiting_moves();
  if (commands_.empty()) return;
  const auto found = std::ranges::find(known_, commands_, &Known::commands);
  if (found == known_.end()) {
    known_.push_front({commands_});
    if (known_.size() > kMostKnown) known_.pop_back();
    return launch_each();
  }
  known_.splice(known_.begin(), known_, found);
  if (!found->graph && ++found->repeats < kRepeatsBeforeGraph) return launch_each();
  if (!found->graph) found->graph = capture(stream_.get(), [&] { launch_each(); });
  replay(found->graph.get(), stream_.get());
}

std::span<float> Queue::finish(const Tensor& result) {
  const DeviceScope scope(device_);
  const int64_t count = count_elements(result);
  if (4 * count > result_bytes_) {
    result_ = allocate_pinned(4 * count);
    result_bytes_ = 4 * count;
  }
  for (const Parcel& parcel : parcels_) upload(parcel.bytes, parcel.device);
  launch();
  if (count > 0) queue_copy(result_.get(), result.data, 4 * count, stream_.get());
  synchronize_stream(stream_.get());
  discard();
  return {static_cast<float*>(result_.get()), static_cast<size_t>(count)};
}

void Queue::discard() {
  moves_ = {};
  waiting_moves_ = 0;
  commands_.clear();
  parcels_.clear();
  data_.clear();
}

}  // namespace foveal::cuda
