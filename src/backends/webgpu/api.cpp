#include "backends/webgpu/api.hpp"

#include "core/os/library.hpp"

namespace foveal::webgpu {
namespace {

std::string& library_path() {
  static std::string path = FOVEAL_WGPU_LIBRARY;
  return path;
}

Api load() {
  const os::Library library(library_path());
  Api api{};
#define FOVEAL_LOAD(name) \
  api.name = reinterpret_cast<decltype(api.name)>(library.find("wgpu" #name));
  FOVEAL_WGPU_FUNCTIONS(FOVEAL_LOAD)
#undef FOVEAL_LOAD
  return api;
}

}  // namespace

void load_from(std::string path) { library_path() = std::move(path); }

const Api& wgpu() {
  static const Api api = load();
  return api;
}

}  // namespace foveal::webgpu
