#pragma once

#include <random>

#include "core/path.hpp"

namespace foveal::test {

/// A new one, whose name no single code page of Windows can spell.
inline std::filesystem::path temporary_path(const std::string& name) {
  return std::filesystem::temp_directory_path() /
         from_utf8(name + " é模型🦉 " + std::to_string(std::random_device()()));
}

}  // namespace foveal::test
