#include "backends/cpu/processor.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <algorithm>
#include <initializer_list>

namespace foveal::cpu {

#ifdef __x86_64__
namespace {

struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

Leaf cpuid(unsigned number, unsigned part = 0) {
  Leaf leaf;
  __get_cpuid_count(number, part, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
  return leaf;
}

bool has_bits(unsigned word, std::initializer_list<int> bits) {
  return std::ranges::all_of(bits, [&](int bit) { return (word >> bit & 1) != 0; });
}

/// XCR0: the registers that the system saves for each thread.
unsigned saved_registers() {
  unsigned low = 0;
  if (has_bits(cpuid(1).ecx, {27})) asm volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");  // OSXSAVE
  return low;
}

}  // namespace

X86Features x86_features() {
  const unsigned vendor = cpuid(0).ebx;
  const unsigned saved = saved_registers();
  const Leaf extended = cpuid(7);
  const Leaf newer = extended.eax >= 1 ? cpuid(7, 1) : Leaf{};
  // FMA, AVX and F16C; AVX2 and BMI2.
  const bool avx2 = has_bits(saved, {1, 2}) && has_bits(cpuid(1).ecx, {12, 28, 29}) &&
                    has_bits(extended.ebx, {5, 8});
  // F, DQ, BW and VL.
  const bool avx512 = has_bits(saved, {5, 6, 7}) && has_bits(extended.ebx, {16, 17, 30, 31});
  return {.intel = vendor == signature_INTEL_ebx,
          .zen5 = vendor == signature_AMD_ebx && has_bits(extended.edx, {8}),  // VP2INTERSECT
          .avx2 = avx2,
          .avx_vnni = avx2 && has_bits(newer.eax, {4}),
          .avx512 = avx512,
          .avx512_vnni = avx512 && has_bits(extended.ecx, {11}),
          .avx512_bf16 = avx512 && has_bits(newer.eax, {5}),
          .amx = has_bits(saved, {17, 18}) && has_bits(extended.edx, {22, 24, 25})};
}

const bool kPrefersFewStreams = x86_features().zen5;
#else
const bool kPrefersFewStreams = false;
#endif

}  // namespace foveal::cpu
