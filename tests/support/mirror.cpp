#include "support/mirror.hpp"

#include <algorithm>
#include <cstdlib>
#include <string_view>

namespace foveal::test {

Device device_under_test() {
  const char* name = std::getenv("FOVEAL_TEST_DEVICE");
  const std::string_view chosen = name == nullptr ? "" : name;
  return chosen == "webgpu" ? Device::kWebGpu : chosen == "cuda" ? Device::kCuda : Device::kCpu;
}

Tensor Mirror::operator()(const Tensor& host) {
  Tensor placed = host;
  placed.device = device_under_test();
  if (placed.device == Device::kCpu || count_elements(host) == 0) return placed;

  const Range extent = extent_of(host);
  const Tensor bytes(reinterpret_cast<const void*>(extent.begin), DType::kUint8, {extent.size()});
  auto found = std::ranges::find_if(copies_, [&](const Copy& known) {
    return known.host.data == bytes.data && known.host.shape == bytes.shape;
  });
  if (found == copies_.end()) {
    const Range own = Range{0, extent.size()}.shift(304 + extent.begin % 16);
    const DeviceArray memory(placed.device, DType::kUint8, {round_up(own.end, 4)});
    std::vector<std::byte> padded(round_up(own.end, 4), std::byte{0xff});
    std::copy_n(static_cast<const std::byte*>(bytes.data), own.size(), &padded[own.begin]);
    copy({padded.data(), DType::kUint8, {std::ssize(padded)}}, memory.tensor());
    found = copies_.insert(copies_.end(), {bytes, slice(memory.tensor(), 0, own), memory});
  }
  const int64_t first = static_cast<std::byte*>(host.data) - static_cast<std::byte*>(bytes.data);
  const Tensor start = slice(found->device, 0, {first, first});
  placed.data = start.data;
  placed.buffer_offset = start.buffer_offset;
  return placed;
}

void Mirror::fetch() const {
  for (const Copy& each : copies_) {
    std::vector<std::byte> bytes(each.host.shape[0]);
    copy(each.device, {bytes.data(), DType::kUint8, {std::ssize(bytes)}});
    auto* host = static_cast<std::byte*>(each.host.data);
    if (!std::equal(bytes.begin(), bytes.end(), host)) std::ranges::copy(bytes, host);
  }
}

}  // namespace foveal::test
