#pragma once

#include <cstdint>

#include "foveal/export.h"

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

using TaskFunction = void (*)(const void* context, int64_t task, Worker worker);

FOVEAL_INTERNAL void run_tasks(int64_t tasks, int threads, TaskFunction function,
                               const void* context);

/// Calls body(task, worker), which must not throw, for each task. Tasks go in order to whichever
/// thread is free, so one that the system has descheduled holds up no more than the task it has.
/// Subnormals are flushed and rounding is to nearest, whatever the caller's modes.
template <class Body>
void parallel_for(int64_t tasks, int threads, const Body& body) {
  const TaskFunction call = [](const void* context, int64_t task, Worker worker) {
    (*static_cast<const Body*>(context))(task, worker);
  };
  run_tasks(tasks, threads, call, &body);
}

}  // namespace foveal::cpu
