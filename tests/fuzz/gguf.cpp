#include "load/checkpoint.hpp"

#include "dry_run.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace foveal;
  return dry_run_or_refuse([&] {
    StoredTensors tensors;
    const Config metadata = read_gguf(std::as_bytes(std::span(data, size)), "input", tensors);
    return Checkpoint{"input", metadata, metadata, metadata, std::move(tensors)};
  });
}
