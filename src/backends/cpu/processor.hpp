// The few processor controls that are not arithmetic.
#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "foveal/export.h"

namespace foveal::cpu {

/// What both the processor and the system support.
struct X86Features {
  bool intel, zen5;
  bool avx2, avx_vnni, avx512, avx512_vnni, avx512_bf16;
  bool amx;  // its registers, and their bfloat16 and 8-bit products
};
/// In place of __builtin_cpu_supports, which says no to everything in Zig's runtime for Windows.
X86Features x86_features();

/// Most cores need several streams of reads to keep memory busy, but Zen 5 loses a fifth of its
/// bandwidth with more than two.
FOVEAL_INTERNAL extern const bool kPrefersFewStreams;

/// Tells the core that it is in a spin loop.
inline void pause() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// For its lifetime: round to nearest, no traps, and subnormals flushed. Softmax weights underflow
/// all the time, and some cores take a hundred cycles over each subnormal.
class KernelFloatMode {
 public:
  KernelFloatMode() : saved_(read()) { write(kMode); }
  ~KernelFloatMode() { write(saved_); }
  KernelFloatMode(const KernelFloatMode&) = delete;
  KernelFloatMode& operator=(const KernelFloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kMode = _MM_MASK_MASK | _MM_FLUSH_ZERO_ON | 0x40;  // 0x40: inputs too
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint64_t kMode = 1 << 24;  // FPCR.FZ
  static uint64_t read() {
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr uint64_t kMode = 0;
  static uint64_t read() { return 0; }
  static void write(uint64_t) {}
#endif

  uint64_t saved_;
};

}  // namespace foveal::cpu
