#include "threads.hpp"

#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <utility>
#include <vector>

namespace foveal::cuda {
namespace {

constexpr int64_t kMostSharedBytes = 163 << 10;  // as on an A100

struct Meeting {
  int arrived = 0;
  int64_t round = 0;
  std::array<void*, 32> lanes{};
  void (*work)(const std::array<void*, 32>&) = nullptr;
};

struct Copy {
  void* to;
  const void* from;  // null for zeros
  int bytes;
  size_t commit;
};

struct Fiber {
  jmp_buf place{};
  std::vector<std::byte> stack;
  bool done = true;
  const Meeting* awaited = nullptr;
  int64_t round = 0;
  std::deque<Copy> copies;
  size_t commits = 0;

  bool ready() const { return !done && (awaited == nullptr || awaited->round != round); }
};

struct Machine {
  std::array<Fiber, kThreads> fibers;
  Meeting barrier;
  std::array<Meeting, kWarps> warps;
  alignas(16) std::array<std::byte, kMostSharedBytes> shared{};
  int64_t shared_bytes = 0;
  const std::function<void()>* kernel = nullptr;
  int64_t launches = 0;
  int64_t block = 0;
  int thread = 0;
  jmp_buf scheduler{};
} machine;

void expect(bool holds, const char* fault) {
  if (holds) return;
  std::fprintf(stderr, "block %ld, thread %d: %s\n", long{machine.block}, machine.thread, fault);
  std::abort();
}

Fiber& self() { return machine.fibers[machine.thread]; }

// swapcontext() makes a system call, so it only starts the fibers.
// NOLINTBEGIN(modernize-avoid-setjmp-longjmp)
void yield() {
  if (_setjmp(self().place) == 0) _longjmp(machine.scheduler, 1);
}

void fiber_main() {
  for (;;) {
    (*machine.kernel)();
    self().done = true;
    yield();
  }
}

void resume(int thread) {
  machine.thread = thread;
  if (_setjmp(machine.scheduler) != 0) return;
  if (!self().stack.empty()) _longjmp(self().place, 1);
  self().stack.resize(128 << 10);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = self().stack.data(), .ss_size = self().stack.size()};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}
// NOLINTEND(modernize-avoid-setjmp-longjmp)

/// Gives whether any lane could move.
bool run_warp(int warp) {
  bool moved = false;
  for (bool again = true; std::exchange(again, false);) {
    for (int thread = 32 * warp; thread < 32 * (warp + 1); ++thread) {
      if (!machine.fibers[thread].ready()) continue;
      resume(thread);
      moved = again = true;
    }
  }
  return moved;
}

/// True for the last to arrive, who goes straight on.
bool arrive(Meeting& meeting, int size) {
  if (++meeting.arrived == size) {
    meeting.arrived = 0;
    ++meeting.round;
    return true;
  }
  self().awaited = &meeting;
  self().round = meeting.round;
  yield();
  self().awaited = nullptr;
  return false;
}

}  // namespace

void run_grid(const Grid& grid, const std::function<void()>& kernel) {
  expect(grid.shared_bytes <= kMostSharedBytes, "asks for too much shared memory");
  ++machine.launches;
  machine.kernel = &kernel;
  machine.shared_bytes = grid.shared_bytes;
  for (machine.block = 0; machine.block < grid.blocks; ++machine.block) {
    std::memset(machine.shared.data(), 0xff, grid.shared_bytes);
    for (Fiber& fiber : machine.fibers) fiber.done = false;
    for (bool moved = true; std::exchange(moved, false);) {
      for (int turn = 0; turn < kWarps; ++turn) {
        moved |= run_warp(machine.block % 2 == 0 ? turn : kWarps - 1 - turn);
      }
    }
    for (const Fiber& fiber : machine.fibers) {
      expect(fiber.done, "a thread waits for others that never come");
      expect(fiber.copies.empty(), "a thread ended with a copy under way");
    }
  }
}

int64_t count_launches() { return machine.launches; }

int thread_index() { return machine.thread; }
int64_t block_index() { return machine.block; }
std::byte* shared_memory() { return machine.shared.data(); }

void check_shared(const void* address, int bytes) {
  const int64_t offset = static_cast<const std::byte*>(address) - shared_memory();
  expect(offset >= 0 && offset + bytes <= machine.shared_bytes && offset % bytes == 0,
         "a place in shared memory is out of range or misaligned");
}

void sync_block() { arrive(machine.barrier, kThreads); }

void meet_in_warp(void* own, void (*work)(const std::array<void*, 32>&)) {
  Meeting& meeting = machine.warps[machine.thread / 32];
  expect(meeting.arrived == 0 || meeting.work == work, "the lanes of a warp have diverged");
  meeting.work = work;
  meeting.lanes[machine.thread % 32] = own;
  if (arrive(meeting, 32)) work(meeting.lanes);
}

void sync_warp() {
  meet_in_warp(nullptr, [](const std::array<void*, 32>&) {});
}

bool any_in_warp(bool holds) {
  meet<bool, [](const auto& lane) {
    bool any = false;
    for (int index = 0; index < 32; ++index) any |= lane(index);
    for (int index = 0; index < 32; ++index) lane(index) = any;
  }>(holds);
  return holds;
}

float shuffle_xor(float value, int distance) {
  struct Lane {
    float value;
    int distance;
    float result;
  } own{value, distance, 0};
  meet<Lane, [](const auto& lane) {
    for (int index = 0; index < 32; ++index)
      lane(index).result = lane(index ^ lane(index).distance).value;
  }>(own);
  return own.result;
}

void start_copy(void* shared, const void* global, int bytes, bool present) {
  check_shared(shared, bytes);
  expect(reinterpret_cast<uintptr_t>(global) % bytes == 0, "the source of a copy is misaligned");
  std::memset(shared, 0xff, bytes);
  self().copies.push_back({shared, present ? global : nullptr, bytes, self().commits});
}

void commit_copies() { ++self().commits; }

void finish_copies(size_t pending) {
  constexpr std::array<std::byte, 16> kZeros{};
  std::deque<Copy>& copies = self().copies;
  for (; !copies.empty() && copies[0].commit + pending < self().commits; copies.pop_front()) {
    std::memcpy(copies[0].to, copies[0].from ? copies[0].from : kZeros.data(), copies[0].bytes);
  }
}

}  // namespace foveal::cuda
