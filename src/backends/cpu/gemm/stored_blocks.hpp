// GGUF's blocks of kLanes rows, a row in each lane.
#pragma once

#include <algorithm>

#include "backends/cpu/simd/bytes.hpp"
#include "formats/stored_matrix.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

class StoredBlocks {
 public:
  /// Lanes past the last row repeat it.
  StoredBlocks(const StoredMatrix& matrix, int64_t first_row) : format_(matrix.format) {
    for (int lane = 0; lane < kLanes; ++lane) {
      rows_[lane] = matrix.row(std::min(first_row + lane, matrix.rows - 1));
    }
  }

 protected:
  void go_to(int64_t block) { start_ = block * traits_of(format_).block_bytes; }

  template <class T = uint32_t>
  Words word(int64_t place) const {
    return bit_cast<Words>(generate<kLanes>(
        [&](int lane) -> uint32_t { return load_whole<T>(rows_[lane] + start_ + place); }));
  }
  Words half(int64_t place) const { return word<uint16_t>(place); }

  const Format format_;

 private:
  std::array<const std::byte*, kLanes> rows_{};
  int64_t start_ = 0;
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
