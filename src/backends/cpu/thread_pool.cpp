#include "backends/cpu/thread_pool.hpp"

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#include "backends/cpu/processor.hpp"
#include "core/error.hpp"
#include "core/interrupt.hpp"
#include "core/os/process.hpp"
#include "core/scope_exit.hpp"
#include "core/task_timer.hpp"
#include "foveal/runtime.hpp"

namespace foveal::cpu {

struct Worker::Job {
  TaskFunction function;
  const void* context;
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

/// Runs one job at a time. Threads write only to cache lines of their own until they take from each
/// other's shares, and a job never waits for a worker that has not joined it.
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

  std::vector<NodeShares> nodes() const { return Affinity(cores_, allowed_, threads()).nodes(); }

  /// Between enter() and leave(). It takes no lock unless a thread has gone to sleep.
  void run(Job& job, int64_t tasks, int most_threads, Deal deal) {
    place_threads(most_threads);
    const bool by_node = deal == Deal::kInRuns && affinity_.nodes().size() > 1;
    const int count = by_node || tasks > most_threads ? most_threads : static_cast<int>(tasks);
    hire(count - 1);
    for (int index = 0; index < count; ++index) {
      const Range own =
          deal == Deal::kInRuns ? Range{0, tasks}.part(index, count) : Range{index, tasks};
      shares_[index].next.store(own.begin, std::memory_order_relaxed);
      shares_[index].end = own.end;
    }
    job_ = &job;
    stride_ = deal == Deal::kInRuns ? 1 : count;
    const uint64_t closed = posted_ + kNextJob;
    posted_ = closed + count;
    wake(job_posted_, sleeping_workers_);

    work(0, count);
    posted_ = closed;
    int waited_for = 1;
    const auto finished = [&] {
      while (waited_for < count && !joined_[waited_for].value) ++waited_for;
      return waited_for == count;
    };
    if (wait_briefly(finished)) return;
    while (!finished()) {
      Worker(0, job).interrupted();
      std::unique_lock lock(mutex_);
      ++sleeping_callers_;
      worker_left_.wait_for(lock, 50ms, finished);
      --sleeping_callers_;
    }
  }

 private:
  static constexpr uint64_t kNextJob = 2 * kMaxThreads;
  static constexpr int kApart = 128;  // bytes: cache lines are fetched in pairs

  struct alignas(kApart) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };
  struct alignas(kApart) Flag {
    std::atomic<bool> value;
  };

  void wake(std::condition_variable& condition, const std::atomic<int>& sleepers) {
    if (sleepers == 0) return;
    const std::lock_guard lock(mutex_);
    condition.notify_all();
  }

  void hire(int count) {
    try {
      while (std::ssize(workers_) < count) {
        const int index = static_cast<int>(workers_.size()) + 1;
        workers_.emplace_back(&Pool::serve, this, index);
        pin(index);
      }
    } catch (const std::system_error& error) {
      fail(ErrorCode::kUnavailable, "cannot start thread ", workers_.size() + 2, ": ",
           error.what());
    }
  }

  void place_threads(int job_threads) {
    if (job_threads == threads() && affinity_.threads() != job_threads) {
      affinity_ = Affinity(cores_, allowed_, job_threads);
      for (int index = 1; index <= std::ssize(workers_); ++index) pin(index);
    }
    if (const int moved = affinity_.follow_caller(os::current_cpu())) pin(moved);
  }

  /// Once the user has changed the masks, they are the user's business.
  void pin(int index) {
    if (index > std::ssize(workers_) || os::allowed_cpus() != allowed_) return;
    os::confine(workers_[index - 1],
                index < affinity_.threads() ? affinity_.cpus(index) : allowed_);
  }

  void work(int index, int count) {
    const Worker worker(index, *job_);
    const int own = count == affinity_.threads() ? affinity_.share(index) : index;
    for (int step = 0; step < count; ++step) {
      Share& share = shares_[own + step < count ? own + step : own + step - count];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const int64_t task = share.next.fetch_add(stride_, std::memory_order_relaxed);
        if (task < share.end) job_->run(task, worker);
      }
    }
  }

  void serve(int index) {
    const KernelFloatMode mode;
    uint64_t done = 0;
    uint64_t seen = 0;
    const auto count = [&] { return static_cast<int>(seen % kNextJob); };
    const auto invited = [&] {
      seen = posted_;
      return seen != done && index < count();
    };
    while (true) {
      if (!wait_briefly(invited)) {
        std::unique_lock lock(mutex_);
        ++sleeping_workers_;
        job_posted_.wait(lock, invited);
        --sleeping_workers_;
      }
      // Either the caller sees the flag, or this sees that the job has closed.
      joined_[index].value = true;
      if (posted_ == seen) work(index, count());
      joined_[index].value = false;
      wake(worker_left_, sleeping_callers_);
      done = seen;
    }
  }

  const os::CpuSet allowed_ = os::allowed_cpus();
  const std::vector<os::Core> cores_ = os::performance_cores(allowed_);
  Affinity affinity_;
  std::vector<std::thread> workers_;
  alignas(kApart) std::mutex mutex_;
  std::condition_variable turn_ended_, job_posted_, worker_left_;
  bool taken_ = false;
  alignas(kApart) std::atomic<int> sleeping_workers_ = 0;
  std::atomic<int> sleeping_callers_ = 0;
  alignas(kApart) std::atomic<uint64_t> posted_ =
      0;  // the job's number, and its threads while open
  Job* job_ = nullptr;
  int64_t stride_ = 1;
  std::array<Share, kMaxThreads> shares_{};
  std::array<Flag, kMaxThreads> joined_{};  // by thread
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

std::vector<NodeShares> numa_nodes() { return pool().nodes(); }

void run_tasks(int64_t tasks, int threads, Deal deal, TaskFunction function, const void* context) {
  const KernelFloatMode mode;
  Job job{function, context};
  // A signal handler that an interrupt poll runs may call back in, while the pool is taken.
  if (tasks <= 1 || threads <= 1 || inside_job) {
    for (int64_t task = 0; task < tasks; ++task) job.run(task, Worker(0, job));
  } else if (TaskTimer* timer = TaskTimer::current()) {
    timer->run(tasks, threads, [&](int64_t task) { job.run(task, Worker(0, job)); });
  } else {
    const ParallelRegion region;
    inside_job = true;
    const ScopeExit leaving([] { inside_job = false; });
    pool().run(job, tasks, threads, deal);
  }
  if (job.interrupted) InterruptScope::throw_if_requested();
}

}  // namespace foveal::cpu
