#pragma once

#include <optional>
#include <string>

namespace foveal {

using Renames = std::initializer_list<std::pair<std::string_view, std::string_view>>;

inline std::optional<std::string_view> look_up(Renames renames, std::string_view name) {
  for (const auto& [from, to] : renames) {
    if (from == name) return to;
  }
  return std::nullopt;
}

/// What transformers calls a tensor of a GGUF file. A name with no counterpart stays as it is.
std::string tensor_name(const std::string& name, const std::string& architecture);

}  // namespace foveal
