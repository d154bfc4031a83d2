#pragma once

#include <filesystem>

#include "foveal/export.h"

namespace foveal::os {

/// A shared library, which stays loaded.
class FOVEAL_INTERNAL Library {
 public:
  /// A bare file name is looked for where the system keeps libraries.
  explicit Library(const std::filesystem::path& path);

  void* find(const char* symbol) const;

  /// The file that holds this code: a library, the Python module or a program.
  static std::filesystem::path own_path();

 private:
  void* handle_;
};

}  // namespace foveal::os
