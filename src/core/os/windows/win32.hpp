#pragma once

#define WIN32_LEAN_AND_MEAN
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>

#include <array>
#include <string>

#include "core/path.hpp"

namespace foveal::os {

/// The system's words for an error, in UTF-8, which std::system_category() does not give.
inline std::string reason_for(DWORD error) {
  std::array<wchar_t, 256> text{};
  FormatMessageW(
      FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS | FORMAT_MESSAGE_MAX_WIDTH_MASK,
      nullptr, error, 0, text.data(), text.size(), nullptr);
  return to_utf8(text.data()) + "(error " + std::to_string(error) + ")";
}

}  // namespace foveal::os
