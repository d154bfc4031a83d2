// Paths as text are UTF-8. On Windows, std::filesystem's own conversions use the ANSI code page.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "core/error.hpp"

namespace foveal {

inline std::string to_utf8(const std::filesystem::path& path) {
  const std::u8string text = path.u8string();
  return {text.begin(), text.end()};
}

inline std::filesystem::path from_utf8(std::string_view text) {
  try {
    return std::u8string(text.begin(), text.end());
  } catch (const std::runtime_error&) {  // on Windows alone
    fail(ErrorCode::kBadFile, "the path ", text, " is not in UTF-8");
  }
}

}  // namespace foveal
