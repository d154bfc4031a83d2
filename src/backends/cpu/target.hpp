// Kernels are compiled once per target, each with one kind of dot instruction.
#pragma once

#include <string_view>

#include "foveal/export.h"

namespace foveal::cpu {

enum class Target { kPortable, kAvx2, kAvx512, kAvx512Bf16, kNeon, kNeonBf16 };

struct InstructionSet {
  std::string_view name;
  Target float32;   // multiplies float32 operands, and so serves every type
  Target bfloat16;  // multiplies pairs of bfloat16; the same as float32 if there is no such dot

  bool has_bfloat16() const { return bfloat16 != float32; }
};

/// The best instruction set present, or the one that FOVEAL_ISA names.
FOVEAL_INTERNAL const InstructionSet& active_instruction_set();

/// Each target defines this for itself, for each table of kernels.
template <class Table, Target kTarget>
const Table& compiled_kernels();

template <class Table>
const Table& kernels_of(Target target) {
  switch (target) {
#if defined(__x86_64__)
    case Target::kAvx2: return compiled_kernels<Table, Target::kAvx2>();
    case Target::kAvx512: return compiled_kernels<Table, Target::kAvx512>();
    case Target::kAvx512Bf16: return compiled_kernels<Table, Target::kAvx512Bf16>();
#elif defined(__aarch64__)
    case Target::kNeon: return compiled_kernels<Table, Target::kNeon>();
    case Target::kNeonBf16: return compiled_kernels<Table, Target::kNeonBf16>();
#endif
    default: return compiled_kernels<Table, Target::kPortable>();
  }
}

}  // namespace foveal::cpu
