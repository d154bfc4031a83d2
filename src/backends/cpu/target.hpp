// Kernels are compiled once per target, each with one kind of dot instruction.
#pragma once

#include <string_view>

#include "foveal/tensor.hpp"

namespace foveal::cpu {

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
  kNeonBf16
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

/// For the tables that are compiled only for the targets of InstructionSet::float32.
template <class Table>
const Table& float32_kernels_of(Target target) {
  switch (target) {
#if defined(__x86_64__)
    case Target::kAvx2: return compiled_kernels<Table, Target::kAvx2>();
    case Target::kAvx512: return compiled_kernels<Table, Target::kAvx512>();
#elif defined(__aarch64__)
    case Target::kNeon: return compiled_kernels<Table, Target::kNeon>();
#endif
    default: return compiled_kernels<Table, Target::kPortable>();
  }
}

/// For those of InstructionSet::bfloat16 too.
template <class Table>
const Table& kernels_of(Target target) {
  switch (target) {
#if defined(__x86_64__)
    case Target::kAvx512Bf16: return compiled_kernels<Table, Target::kAvx512Bf16>();
    case Target::kAmxBf16: return compiled_kernels<Table, Target::kAmxBf16>();
#elif defined(__aarch64__)
    case Target::kNeonBf16: return compiled_kernels<Table, Target::kNeonBf16>();
#endif
    default: return float32_kernels_of<Table>(target);
  }
}

/// For those of InstructionSet::bytes.
template <class Table>
const Table& byte_kernels_of(Target target) {
  switch (target) {
#if defined(__x86_64__)
    case Target::kAvx2: return compiled_kernels<Table, Target::kAvx2>();
    case Target::kAvx2Vnni: return compiled_kernels<Table, Target::kAvx2Vnni>();
    case Target::kAvx512: return compiled_kernels<Table, Target::kAvx512>();
    case Target::kAvx512Vnni: return compiled_kernels<Table, Target::kAvx512Vnni>();
    case Target::kAmxInt8: return compiled_kernels<Table, Target::kAmxInt8>();
#elif defined(__aarch64__)
    case Target::kNeon: return compiled_kernels<Table, Target::kNeon>();
    case Target::kNeonDot: return compiled_kernels<Table, Target::kNeonDot>();
#endif
    default: return compiled_kernels<Table, Target::kPortable>();
  }
}

}  // namespace foveal::cpu
