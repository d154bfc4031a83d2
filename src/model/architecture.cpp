#include "model/architecture.hpp"

namespace foveal {

Architecture find_architecture(const Config& config) {
  constexpr std::pair<std::string_view, Architecture> kArchitectures[] = {{"llama", build_llama}};
  const std::string type = config.text("model_type");
  std::string known;
  for (const auto& [name, build] : kArchitectures) {
    if (name == type) return build;
    known.append(known.empty() ? "" : ", ").append(name);
  }
  config.refuse("the architecture '", type, "' is not supported; foveal runs ", known);
}

}  // namespace foveal
