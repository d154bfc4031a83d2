// ldmatrix and mma.m16n8k16, for a whole warp.
#pragma once

#include <array>
#include <cstdint>

namespace foveal::cuda {

void load_fragments(uint32_t (&words)[4], const void* row, bool transposed);
/// In float16 or else bfloat16.
void multiply_fragments(float (&c)[4], const uint32_t (&a)[4], std::array<uint32_t, 2> b,
                        bool half);

}  // namespace foveal::cuda
