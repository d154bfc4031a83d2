#include "backends/webgpu/api.hpp"

#include <cstdlib>

#include "core/os/library.hpp"
#include "core/path.hpp"

namespace foveal::webgpu {
namespace {

namespace fs = std::filesystem;

std::string& given_path() {
  static std::string path;
  return path;
}

fs::path find_library() {
  if (const char* named = std::getenv("FOVEAL_WGPU_LIBRARY"); named != nullptr && *named != 0)
    return named;
  if (!given_path().empty()) return from_utf8(given_path());
  // A wheel's libraries lie in foveal/lib or foveal/bin, where pip puts Python's wgpu beside them.
  const fs::path packages = os::Library::own_path().parent_path().parent_path().parent_path();
  std::error_code ignored;
  if (exists(packages / "wgpu-" FOVEAL_WGPU_VERSION ".dist-info", ignored))
    return packages / "wgpu/resources" / FOVEAL_WGPU_NAME "-release" FOVEAL_WGPU_SUFFIX;
  return FOVEAL_WGPU_NAME FOVEAL_WGPU_SUFFIX;
}

os::Library open_library() {
  try {
    return os::Library(find_library());
  } catch (const Error& error) {
    fail(error.code(), error.what(),
         "; WebGPU needs wgpu-native, whose path may be given in FOVEAL_WGPU_LIBRARY");
  }
}

Api load() {
  const os::Library library = open_library();
  Api api{};
#define FOVEAL_LOAD(name) \
  api.name = reinterpret_cast<decltype(api.name)>(library.find("wgpu" #name));
  FOVEAL_WGPU_FUNCTIONS(FOVEAL_LOAD)
#undef FOVEAL_LOAD
  return api;
}

}  // namespace

void load_from(std::string path) { given_path() = std::move(path); }

const Api& wgpu() {
  static const Api api = load();
  return api;
}

}  // namespace foveal::webgpu
