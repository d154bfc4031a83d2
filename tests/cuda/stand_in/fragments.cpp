#include "fragments.hpp"

#include <cuda_fp16.h>

#include <bit>

#include "threads.hpp"

namespace foveal::cuda {
namespace {

/// Where a lane's values lie in a column-major matrix, as CuTe's traits of SM80_16x8x16 state it: a
/// stride for the lane's place in its four, for the number of its four, and for each bit of the
/// value's number. The kernels do not use this form, so each checks the other.
struct Layout {
  int place, four;
  std::array<int, 3> bits;

  constexpr int operator()(int lane, int value) const {
    return lane % 4 * place + lane / 4 * four + value % 2 * bits[0] + value / 2 % 2 * bits[1] +
           value / 4 * bits[2];
  }
};
constexpr Layout kLeft{32, 1, {16, 8, 128}};  // [m, k]
constexpr Layout kRight{16, 1, {8, 64}};      // [n, k]
constexpr Layout kSums{32, 1, {16, 8}};       // [m, n]

float element(const uint32_t* words, int value, bool half) {
  const auto bits = static_cast<uint16_t>(words[value / 2] >> 16 * (value % 2));
  return half ? __half2float(__half_raw{bits}) : std::bit_cast<float>(uint32_t{bits} << 16);
}

}  // namespace

void load_fragments(uint32_t (&words)[4], const void* row, bool transposed) {
  check_shared(row);
  struct Lane {
    uint32_t* words;
    const uint16_t* row;
    bool transposed;
  } own{words, static_cast<const uint16_t*>(row), transposed};
  meet<Lane, [](const auto& lane) {
    for (int index = 0; index < 32; ++index) {
      for (int matrix = 0; matrix < 4; ++matrix) {
        const auto at = [&](int column) -> uint32_t {
          return lane(index).transposed ? lane(8 * matrix + column).row[index / 4]
                                        : lane(8 * matrix + index / 4).row[column];
        };
        lane(index).words[matrix] = at(index % 4 * 2) | at(index % 4 * 2 + 1) << 16;
      }
    }
  }>(own);
}

void multiply_fragments(float (&c)[4], const uint32_t (&a)[4], std::array<uint32_t, 2> b,
                        bool half) {
  struct Lane {
    float* c;
    const uint32_t *a, *b;
    bool half;
  } own{c, a, b.data(), half};
  meet<Lane, [](const auto& lane) {
    std::array<float, 256> left{};
    std::array<float, 128> right{};
    std::array<float, 128> sums{};
    for (int index = 0; index < 32; ++index) {
      const Lane& each = lane(index);
      for (int value = 0; value < 8; ++value)
        left[kLeft(index, value)] = element(each.a, value, each.half);
      for (int value = 0; value < 4; ++value)
        right[kRight(index, value)] = element(each.b, value, each.half);
    }
    for (int n = 0; n < 8; ++n) {
      for (int k = 0; k < 16; ++k) {
        for (int m = 0; m < 16; ++m) sums[m + 16 * n] += left[m + 16 * k] * right[n + 8 * k];
      }
    }
    for (int index = 0; index < 32; ++index) {
      for (int value = 0; value < 4; ++value) lane(index).c[value] += sums[kSums(index, value)];
    }
  }>(own);
}

}  // namespace foveal::cuda
