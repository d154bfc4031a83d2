// Picks the instruction set's header. Each one supplies:
//   kTileRows, kTileStrips      the largest tile of sums that fits the registers
//   fma, max, any_greater       max gives NaN if its second argument is NaN
//   split_power                 2^x as 2^fraction, from 0 to 1, and a scaling by 2^floor(x)
//   load_prefix, store_prefix   touch only the first bytes; loads fill the rest with zeros
//   widen, from_float16, to_float16
//   dot_bfloat16, pack_bfloat16 with FOVEAL_BFLOAT16_DOT
#pragma once

#include FOVEAL_SIMD_HEADER
