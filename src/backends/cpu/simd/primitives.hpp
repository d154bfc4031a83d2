// Picks the instruction set's header. Each one supplies:
//   kTileRows, kTileStrips      the largest tile of sums that fits the registers
//   fma, max, min, any_greater  max gives NaN if its second argument is NaN
//   split_power                 2^x as 2^fraction, from 0 to 1, and a scaling by 2^floor(x)
//   load_prefix, store_prefix   touch only the first bytes; loads fill the rest with zeros
//   widen, from_float16, to_float16
//   dot_bfloat16, pack_bfloat16 with FOVEAL_BFLOAT16_DOT
//   dot_bytes, kByteBias        sum + a . b over the four bytes of each lane, for b within 127 of
//                               zero, and a signed byte a plus the bias, which is 0 or 128
//   multiply_pairs, sum_pairs   with FOVEAL_BYTE_PAIRS: the two halves of that, for an unsigned a
//   mmla                        with FOVEAL_MMLA: see mmla.hpp
//   look_up                     table[byte], for each byte from 0 to 15
#pragma once

#include FOVEAL_SIMD_HEADER
