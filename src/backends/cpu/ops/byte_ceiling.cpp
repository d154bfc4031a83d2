#include "backends/cpu/ceilings.hpp"
#include "backends/cpu/simd/bytes.hpp"
#ifdef FOVEAL_MATRIX_UNIT
#include "backends/cpu/simd/matrix_unit.hpp"
#endif

namespace foveal::cpu::FOVEAL_NAMESPACE {
namespace {

double multiply_bytes(int64_t rounds) {
#ifdef FOVEAL_MATRIX_UNIT
  return 2.0 * sizeof(Words) * exercise_matrix_unit<amx::Product::kSigned>(rounds / 8);
#else
  constexpr int kChains = 12;  // enough to hide the latency of the dot
  const volatile int32_t unknown = 1;
  const Words factor = Words{} + static_cast<uint32_t>(unknown - 1);
  Int sums[kChains];
  unroll<kChains>([&](auto chain) { sums[chain()] = Int{} + int32_t{unknown}; });
  for (int64_t round = 0; round < rounds; ++round) {
    unroll<kChains>([&](auto chain) FOVEAL_INLINED {
      Int& sum = sums[chain()];
#ifdef FOVEAL_BYTE_PAIRS
      sum = bit_cast<Int>(bit_cast<Pairs>(sum) + multiply_pairs(factor, bit_cast<Words>(sum)));
#else
      sum = dot_bytes(sum, factor, bit_cast<Words>(sum));
#endif
    });
  }
  unroll<kChains>([&](auto chain) {
    const Int unused = sums[chain()];
    asm volatile("" : : "m"(unused));
  });
  return 2.0 * kChains * sizeof(Words) * static_cast<double>(rounds);
#endif
}

constexpr ByteCeilingKernels kKernels{multiply_bytes};

}  // namespace
}  // namespace foveal::cpu::FOVEAL_NAMESPACE

FOVEAL_EXPORT_KERNELS(ByteCeilingKernels)
