// Finds a table of kernels among the targets that cmake/kernels.cmake compiled.
#pragma once

#include "backends/cpu/target.hpp"

namespace foveal::cpu {

using enum Target;

template <class Table, Target... kCompiled>
const Table& kernels_among(Target target) {
  const Table* found = nullptr;
  ((found = target == kCompiled ? &compiled_kernels<Table, kCompiled>() : found), ...);
  return *found;
}

// Each takes the member of InstructionSet that it is named for. The second also takes the first's.

template <class Table>
const Table& float32_kernels_of(Target target) {
  return kernels_among<Table, FOVEAL_FLOAT32_TARGETS>(target);
}
template <class Table>
const Table& float_kernels_of(Target target) {
  return kernels_among<Table, FOVEAL_FLOAT_TARGETS>(target);
}
template <class Table>
const Table& byte_kernels_of(Target target) {
  return kernels_among<Table, FOVEAL_BYTE_TARGETS>(target);
}

}  // namespace foveal::cpu
