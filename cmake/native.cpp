// Prints the instruction set that foveal would choose here, and the numbers of its three targets.
#define FOVEAL_VERSION ""

#include <cstdio>

#include "backends/cpu/processor.cpp"
#include "backends/cpu/runtime.cpp"
#include FOVEAL_MACHINE_SOURCE

int main() {
  const foveal::cpu::InstructionSet& best = foveal::cpu::active_instruction_set();
  std::printf("%s;%d;%d;%d", std::string(best.name).c_str(), static_cast<int>(best.float32),
              static_cast<int>(best.bfloat16), static_cast<int>(best.bytes));
}
