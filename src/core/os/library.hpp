#pragma once

#include <dlfcn.h>

#include <string>

#include "core/error.hpp"

namespace foveal::os {

/// A shared library, which stays loaded.
class Library {
 public:
  explicit Library(const std::string& path) : handle_(checked(dlopen(path.c_str(), RTLD_NOW))) {}

  void* find(const char* symbol) const { return checked(dlsym(handle_, symbol)); }

 private:
  static void* checked(void* found) {
    if (found == nullptr) fail(ErrorCode::kUnavailable, "cannot load ", dlerror());
    return found;
  }

  void* handle_;
};

}  // namespace foveal::os
