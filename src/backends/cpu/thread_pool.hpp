#pragma once

#include <cstdint>

#include "backends/cpu/affinity.hpp"

namespace foveal::cpu {

/// One of the threads in a parallel_for.
class Worker {
 public:
  struct Job;
  Worker(int index, Job& job) : index_(index), job_(job) {}

  /// Below the job's thread count; 0 is the caller.
  int index() const { return index_; }
  /// Long tasks ask now and then, and return early if so.
  FOVEAL_INTERNAL bool interrupted() const;

 private:
  int index_;
  Job& job_;
};

/// While one exists, the workers serve its thread alone, and go from one job to the next with no
/// lock in between. It must end on the thread that made it.
class FOVEAL_INTERNAL ParallelRegion {
 public:
  ParallelRegion();
  ~ParallelRegion();
  ParallelRegion(const ParallelRegion&) = delete;
  ParallelRegion& operator=(const ParallelRegion&) = delete;
};

/// The NUMA nodes of threads() threads.
FOVEAL_INTERNAL std::vector<NodeShares> numa_nodes();

/// How a job's tasks are dealt into one share for each thread.
enum class Deal {
  kInTurn,  // so that they start roughly in order
  kInRuns,  // so that a thread's streams of memory are long, and lie in its own NUMA node
};

using TaskFunction = void (*)(const void* context, int64_t task, Worker worker);

FOVEAL_INTERNAL void run_tasks(int64_t tasks, int threads, Deal deal, TaskFunction function,
                               const void* context);

/// Calls body(task, worker), which must not throw, for each task. A thread that ends its share
/// takes from the others, so one that the system has descheduled holds up no more than the task it
/// has. Subnormals are flushed and rounding is to nearest, whatever the caller's modes.
template <Deal kDeal = Deal::kInTurn, class Body>
void parallel_for(int64_t tasks, int threads, const Body& body) {
  const TaskFunction call = [](const void* context, int64_t task, Worker worker) {
    (*static_cast<const Body*>(context))(task, worker);
  };
  run_tasks(tasks, threads, kDeal, call, &body);
}

}  // namespace foveal::cpu
