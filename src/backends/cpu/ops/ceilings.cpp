#include "backends/cpu/ceilings.hpp"

#include "backends/cpu/simd/dot.hpp"
#ifdef FOVEAL_MATRIX_UNIT
#include "backends/cpu/simd/matrix_unit.hpp"
#endif

namespace foveal::cpu::FOVEAL_NAMESPACE {
namespace {

/// Makes the compiler produce a value that nothing uses.
FOVEAL_INLINE void keep(Float value) { asm volatile("" : : "m"(value)); }

double multiply_registers(int64_t rounds) {
#ifdef FOVEAL_MATRIX_UNIT
  return 2.0 * kOperandElements * exercise_matrix_unit<amx::Product::kBfloat16>(rounds / 8);
#else
  constexpr int kChains = 12;  // enough to hide the latency of the dot
  const volatile float unknown = 1e-3F;
  const Operand zero = splat(unknown) * 0;
  auto sums = generate<kChains>([&](int) { return splat(unknown); });
  for (int64_t round = 0; round < rounds; ++round) {
    FOVEAL_UNROLL
    for (Float& sum : sums) sum = dot(sum, sum, zero);
  }
  FOVEAL_UNROLL
  for (const Float sum : sums) keep(sum);
  return 2.0 * kChains * kOperandElements * static_cast<double>(rounds);
#endif
}

void read(std::span<const std::byte> memory, int streams) {
  const size_t length = memory.size() / streams;
  const uintptr_t ahead = streams == 1 ? 4096 : 1024;
  Words seen{};
  for (size_t offset = 0; offset < length; offset += 64) {
    for (size_t place = offset; place < memory.size(); place += length) {
      const auto address = reinterpret_cast<uintptr_t>(&memory[place]);
      __builtin_prefetch(reinterpret_cast<const void*>(address + ahead), 0, 2);
      seen |= load_whole<Words>(&memory[place]);
    }
  }
  keep(bit_cast<Float>(seen));
}

constexpr CeilingKernels kKernels{multiply_registers, read};

}  // namespace
}  // namespace foveal::cpu::FOVEAL_NAMESPACE

FOVEAL_EXPORT_KERNELS(CeilingKernels)
