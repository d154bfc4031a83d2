#include "formats/gguf.hpp"

#include "survey.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace foveal;
  return survey_or_refuse([&] {
    StoredTensors tensors;
    const Config metadata = read_gguf(std::as_bytes(std::span(data, size)), "input", tensors);
    return translate_gguf("input", metadata, std::move(tensors));
  });
}
