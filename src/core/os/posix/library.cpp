#include "core/os/library.hpp"

#include <dlfcn.h>

#include "core/error.hpp"

namespace foveal::os {
namespace {

void* checked(void* found) {
  if (found == nullptr) fail(ErrorCode::kUnavailable, "cannot load ", dlerror());
  return found;
}

}  // namespace

Library::Library(const std::filesystem::path& path)
    : handle_(checked(dlopen(path.c_str(), RTLD_NOW))) {}

void* Library::find(const char* symbol) const { return checked(dlsym(handle_, symbol)); }

std::filesystem::path Library::own_path() {
  Dl_info info{};
  return dladdr(reinterpret_cast<void*>(checked), &info) == 0 ? "" : info.dli_fname;
}

}  // namespace foveal::os
