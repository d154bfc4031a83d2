// The process-wide choices of instruction set and thread count.
#include "foveal/runtime.hpp"

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdlib>
#include <string>
#include <vector>

#include "backends/cpu/processor.hpp"
#include "backends/cpu/target.hpp"
#include "core/error.hpp"
#include "core/os/machine.hpp"

namespace foveal {
namespace cpu {
namespace {

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

/// From worst to best. Asking for AMX changes the process, so it is not done if another is wanted.
std::vector<InstructionSet> present_instruction_sets([[maybe_unused]] std::string_view wanted) {
  using enum Target;
  std::vector<InstructionSet> present{{"portable", kPortable, kPortable, kPortable}};
#if defined(__x86_64__)
  const X86Features has = x86_features();
  if (!has.avx2) return present;
  present.push_back({"avx2", kAvx2, kAvx2, kAvx2});
  if (has.avx_vnni) present.push_back({"avx2_vnni", kAvx2, kAvx2, kAvx2Vnni});
  if (!has.avx512) return present;
  present.push_back({"avx512", kAvx512, kAvx512, kAvx512});
  if (!has.avx512_vnni) return present;
  present.push_back({"avx512_vnni", kAvx512, kAvx512, kAvx512Vnni});
  if (!has.avx512_bf16) return present;
  present.push_back({"avx512_bf16", kAvx512, kAvx512Bf16, kAvx512Vnni});
  if (std::ranges::count(present, wanted, &InstructionSet::name) > 0) return present;
  if (has.amx && os::request_amx()) {
    present.push_back({"amx", kAvx512, kAmxBf16, kAmxInt8});
  } else if (has.intel) {
    // Its bfloat16 dot is slower than two FMAs.
    std::swap(present.back(), present.end()[-2]);
  }
#elif defined(__aarch64__)
  const os::ArmFeatures has = os::arm_features();
  present.push_back({"neon", kNeon, kNeon, kNeon});
  if (!has.dotprod) return present;
  present.push_back({"neon_dot", kNeon, kNeon, kNeonDot});
  if (!has.bf16) return present;
  present.push_back({"neon_bf16", kNeon, kNeonBf16, kNeonDot});
  if (has.i8mm) present.push_back({"neon_i8mm", kNeon, kNeonBf16, kNeonI8mm});
#endif
  return present;
}

InstructionSet choose_instruction_set() {
  const std::string_view wanted = environment("FOVEAL_ISA");
  std::vector<InstructionSet> present = present_instruction_sets(wanted);
#ifdef FOVEAL_ONLY_ISA
  std::erase_if(present, [](const InstructionSet& set) { return set.name != FOVEAL_ONLY_ISA; });
  if (present.empty() || (!wanted.empty() && wanted != FOVEAL_ONLY_ISA)) {
    fail(ErrorCode::kUnavailable, "this foveal was built for " FOVEAL_ONLY_ISA " alone");
  }
#endif
  if (wanted.empty()) return present.back();
  std::string names;
  for (const InstructionSet& candidate : present) {
    if (candidate.name == wanted) return candidate;
    names.append(names.empty() ? "" : ", ").append(candidate.name);
  }
  fail(ErrorCode::kUnavailable, "FOVEAL_ISA is '", wanted, "', but this processor runs only ",
       names);
}

int default_threads() {
  const std::string_view text = environment("FOVEAL_THREADS");
  if (text.empty()) {
    const int64_t cores = std::ssize(os::performance_cores(os::allowed_cpus()));
    return static_cast<int>(std::clamp<int64_t>(std::min(cores, os::cpu_quota()), 1, kMaxThreads));
  }
  int count = 0;
  const char* end = std::to_address(text.end());
  const bool whole = std::from_chars(std::to_address(text.begin()), end, count).ptr == end;
  require(whole && count >= 1 && count <= kMaxThreads, "FOVEAL_THREADS must be from 1 to ",
          kMaxThreads, ", got '", text, "'");
  return count;
}

std::atomic<int> thread_count = 0;  // 0 until it is first needed

}  // namespace

const InstructionSet& active_instruction_set() {
  static const InstructionSet chosen = choose_instruction_set();
  return chosen;
}

}  // namespace cpu

std::string_view version() noexcept { return FOVEAL_VERSION; }

std::string_view instruction_set() { return cpu::active_instruction_set().name; }

int threads() {
  int count = cpu::thread_count;
  if (count != 0) return count;
  const int detected = cpu::default_threads();
  return cpu::thread_count.compare_exchange_strong(count, detected) ? detected : count;
}

void set_threads(int count) {
  require(count >= 0 && count <= kMaxThreads, "threads must be from 1 to ", kMaxThreads,
          ", or 0 for the default, got ", count);
  cpu::thread_count = count;
}

}  // namespace foveal
