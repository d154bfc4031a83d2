#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace foveal {

/// What a vision tower takes at once: a picture that has been resized for it, or one tile of that.
struct Image {
  int64_t width = 0, height = 0;
  std::vector<uint8_t> pixels;  // [height, width, RGB]
  std::string digest;           // of the pixels, by a hash whose collisions cannot be found
};

}  // namespace foveal
