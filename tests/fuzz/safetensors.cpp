// An input is config.json, a zero byte, and model.safetensors.
#include "load/checkpoint.hpp"

#include <algorithm>

#include "dry_run.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace foveal;
  const auto input = std::as_bytes(std::span(data, size));
  const auto split = std::ranges::find(input, std::byte{0});
  if (split == input.end()) return -1;
  return dry_run_or_refuse([&] {
    StoredTensors tensors;
    read_safetensors({split + 1, input.end()}, "weights", tensors);
    const Config config({input.begin(), split}, "config");
    return Checkpoint{"input", config, config, {}, std::move(tensors)};
  });
}
