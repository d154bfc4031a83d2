#include "backends/cpu/thread_pool.hpp"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#include "backends/cpu/processor.hpp"
#include "core/error.hpp"
#include "core/interrupt.hpp"
#include "core/os/machine.hpp"
#include "core/scope_exit.hpp"

namespace foveal::cpu {

struct Worker::Job {
  TaskFunction function;
  const void* context;
  int64_t tasks;
  std::atomic<int64_t> unfinished;
  std::atomic<bool> interrupted = false;

  void run(int64_t task, Worker worker) const {
    if (!worker.interrupted()) function(context, task, worker);
  }
};

bool Worker::interrupted() const {
  if (index_ == 0 && InterruptScope::poll()) job_.interrupted = true;
  return job_.interrupted.load(std::memory_order_relaxed);
}

namespace {

using Job = Worker::Job;
using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

/// Spins for the gap between two ops of a model, then yields for the gap between two steps.
/// Returns false when it is time to sleep instead.
template <class Condition>
bool wait_briefly(const Condition& ready) {
  const auto start = Clock::now();
  while (!ready()) {
    const auto waited = Clock::now() - start;
    if (waited > 1ms) return false;
    if (waited > 20us) {
      std::this_thread::yield();
    } else {
      pause();
    }
  }
  return true;
}

/// Runs one job at a time. A job ends with its last task: it never waits for an idle worker.
class Pool {
 public:
  /// Waits until no other thread is using the pool.
  void enter() {
    std::unique_lock lock(mutex_);
    while (!turn_ended_.wait_for(lock, 50ms, [&] { return !taken_; })) {
      lock.unlock();
      InterruptScope::throw_if_requested();
      lock.lock();
    }
    taken_ = true;
  }

  void leave() {
    const std::lock_guard lock(mutex_);
    taken_ = false;
    turn_ended_.notify_one();
  }

  /// Between enter() and leave(). It takes no lock unless a thread has gone to sleep.
  void run(Job& job, int threads) {
    hire(threads - 1);
    job_ = &job;
    ticket_ = (static_cast<uint64_t>(threads) << kTaskBits) | job.tasks;
    wake(posted_, sleeping_workers_);

    work(0);
    const auto finished = [&] { return job.unfinished == 0; };
    if (!wait_briefly(finished)) {
      while (!finished()) {
        Worker(0, job).interrupted();
        std::unique_lock lock(mutex_);
        ++sleeping_callers_;
        finished_.wait_for(lock, 50ms, finished);
        --sleeping_callers_;
      }
    }
  }

 private:
  static constexpr int kTaskBits = 48;

  static int64_t tasks_for(uint64_t ticket, int index) {
    const bool invited = index < static_cast<int>(ticket >> kTaskBits);
    return invited ? static_cast<int64_t>(ticket % (uint64_t{1} << kTaskBits)) : 0;
  }

  void wake(std::condition_variable& condition, const std::atomic<int>& sleepers) {
    if (sleepers == 0) return;
    const std::lock_guard lock(mutex_);
    condition.notify_all();
  }

  void hire(int workers) {
    try {
      for (; workers_ < workers; ++workers_) std::thread(&Pool::serve, this, workers_ + 1).detach();
    } catch (const std::system_error& error) {
      fail(ErrorCode::kUnavailable, "cannot start thread ", workers_ + 2, ": ", error.what());
    }
  }

  void work(int index) {
    uint64_t ticket = ticket_;
    while (const int64_t left = tasks_for(ticket, index)) {
      if (!ticket_.compare_exchange_weak(ticket, ticket - 1)) continue;
      Job& job = *job_;  // holding a task keeps its job alive
      job.run(job.tasks - left, Worker(index, job));
      if (--job.unfinished == 0) wake(finished_, sleeping_callers_);
      ticket = ticket_;
    }
  }

  void serve(int index) {
    const KernelFloatMode mode;
    const auto has_work = [&] { return tasks_for(ticket_, index) > 0; };
    while (true) {
      if (!wait_briefly(has_work)) {
        std::unique_lock lock(mutex_);
        ++sleeping_workers_;
        posted_.wait(lock, has_work);
        --sleeping_workers_;
      }
      work(index);
    }
  }

  std::mutex mutex_;
  std::condition_variable turn_ended_, posted_, finished_;
  std::atomic<int> sleeping_workers_ = 0, sleeping_callers_ = 0;
  bool taken_ = false;
  int workers_ = 0;
  alignas(64) std::atomic<uint64_t> ticket_ = 0;  // threads invited, and tasks not yet claimed
  Job* job_ = nullptr;
};

// Never destroyed, since its workers outlive static destructors. A forked child has none of
// those workers, and so starts a pool of its own.
std::atomic<Pool*> current_pool = nullptr;
thread_local bool inside_job = false;
thread_local int open_regions = 0;

[[gnu::constructor]] void forget_pool_on_fork() {
  os::on_fork_in_child([] { current_pool = nullptr; });
}

Pool& pool() {
  Pool* existing = current_pool;
  if (existing != nullptr) return *existing;
  auto fresh = std::make_unique<Pool>();
  return current_pool.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

}  // namespace

ParallelRegion::ParallelRegion() {
  if (open_regions == 0) pool().enter();
  ++open_regions;
}

ParallelRegion::~ParallelRegion() {
  if (--open_regions == 0) pool().leave();
}

void run_tasks(int64_t tasks, int threads, TaskFunction function, const void* context) {
  const KernelFloatMode mode;
  Job job{function, context, tasks, tasks};
  // A signal handler that an interrupt poll runs may call back in, while the pool is taken.
  if (tasks <= 1 || threads <= 1 || inside_job) {
    for (int64_t task = 0; task < tasks; ++task) job.run(task, Worker(0, job));
  } else {
    const ParallelRegion region;
    inside_job = true;
    const ScopeExit leaving([] { inside_job = false; });
    pool().run(job, threads);
  }
  if (job.interrupted) InterruptScope::throw_if_requested();
}

}  // namespace foveal::cpu
