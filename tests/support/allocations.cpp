#include "support/allocations.hpp"

#include <cstdlib>
#include <new>

namespace {
thread_local int64_t* countdown = nullptr;
}

foveal::test::FailingAllocation::FailingAllocation(int64_t spared) : spared_(spared) {
  countdown = &spared_;
}
foveal::test::FailingAllocation::~FailingAllocation() { countdown = nullptr; }

void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return countdown != nullptr && (*countdown)-- == 0 ? nullptr : std::malloc(bytes);
}
void* operator new(size_t bytes) {
  if (void* memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }
