#pragma once

#include <string>
#include <vector>

#include "core/model_backend.hpp"
#include "formats/safetensors.hpp"

namespace foveal {

struct Norm {
  Array gain;
  float epsilon = 0;
};

/// Moves a checkpoint's tensors to a backend, one at a time.
class Loader {
 public:
  /// The tensors `name`.weight and, if `biased`, `name`.bias.
  struct Part {
    std::string name;
    int64_t outputs;
    bool biased = false;
  };

  Loader(const std::filesystem::path& folder, ModelBackend& backend)
      : tensors_(folder), backend_(backend) {}

  Norm norm(const std::string& name, int64_t size, double epsilon);
  std::shared_ptr<Weights> weights(int64_t inputs, const std::vector<Part>& parts,
                                   Fusion fusion = Fusion::kStacked);

 private:
  Safetensors tensors_;
  ModelBackend& backend_;
};

}  // namespace foveal
