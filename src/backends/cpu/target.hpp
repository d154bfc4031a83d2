// Kernels are compiled once per target, each with one kind of dot instruction.
#pragma once

#include <string_view>
#include <type_traits>

#include "foveal/tensor.hpp"

namespace foveal::cpu {

/// cmake/kernels.cmake has them in the same order.
enum class Target {
  kPortable,
  kAvx2,
  kAvx2Vnni,
  kAvx512,
  kAvx512Vnni,
  kAvx512Bf16,
  kAmxBf16,
  kAmxInt8,
  kNeon,
  kNeonDot,
  kNeonBf16,
  kNeonI8mm
};

struct InstructionSet {
  std::string_view name;
  Target float32;   // multiplies float32 operands, and so serves every floating-point type
  Target bfloat16;  // multiplies pairs of bfloat16; the same as float32 if there is no such dot
  Target bytes;     // multiplies fours of 8-bit integers

  Target for_floats(DType dtype) const { return dtype == DType::kBfloat16 ? bfloat16 : float32; }
};

/// The best instruction set present, or the one that FOVEAL_ISA names.
FOVEAL_INTERNAL const InstructionSet& active_instruction_set();

/// Each target defines this for itself, for each table of kernels.
template <class Table, Target kTarget>
const Table& compiled_kernels();

}  // namespace foveal::cpu

/// Ends a file of kernels, whose table is kKernels.
#define FOVEAL_EXPORT_KERNELS(Table)                                                  \
  namespace foveal::cpu {                                                             \
  template <>                                                                         \
  auto compiled_kernels<Table, Target::FOVEAL_TARGET>() -> std::add_const_t<Table>& { \
    return FOVEAL_NAMESPACE::kKernels;                                                \
  }                                                                                   \
  }
