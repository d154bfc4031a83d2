#include "backends/cpu/ceilings.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>

#include "backends/cpu/dispatch.hpp"
#include "backends/cpu/parallel.hpp"

namespace foveal::cpu {
namespace {

template <class Body>
double seconds_for(int64_t tasks, const Body& body) {
  const auto start = std::chrono::steady_clock::now();
  parallel_for(tasks, threads(), [&](int64_t task, Worker) { body(task); });
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

double measure_peak(DType dtype) {
  const InstructionSet& instructions = active_instruction_set();
  const auto multiply =
      dtype == DType::kInt8
          ? byte_kernels_of<ByteCeilingKernels>(instructions.bytes).multiply
          : float_kernels_of<CeilingKernels>(instructions.for_floats(dtype)).multiply;
  std::atomic<int64_t> operations = 0;
  const double seconds = seconds_for(int64_t{200} * threads(), [&](int64_t) {
    operations += static_cast<int64_t>(multiply(20'000));
  });
  return static_cast<double>(operations) / seconds;
}

double measure_bandwidth(std::span<const std::byte> memory) {
  // Some processors need several streams to keep enough reads in flight. Streams that are a power
  // of two apart can halve the speed.
  constexpr int kStreams = 7;
  constexpr int64_t kPart = int64_t{kStreams} * 64 * 4681;
  const auto& kernels = float_kernels_of<CeilingKernels>(active_instruction_set().float32);
  const int64_t parts = std::ssize(memory) / kPart;
  const auto seconds = [&](int streams) {
    return seconds_for(
        parts, [&](int64_t part) { kernels.read(memory.subspan(part * kPart, kPart), streams); });
  };
  return static_cast<double>(parts * kPart) / std::min(seconds(1), seconds(kStreams));
}

}  // namespace foveal::cpu
