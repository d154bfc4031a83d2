#pragma once

#include <nanobind/nanobind.h>

#include <thread>

#include "core/interrupt.hpp"

namespace foveal::python {

/// Releases the GIL for its lifetime. Long calls take it back now and then to run signal handlers,
/// and stop if one raises.
class Unlocked {
 public:
  Unlocked() { state = PyEval_SaveThread(); }
  ~Unlocked() { lock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;

 private:
  /// Neither noexcept nor inlined into what is, so that its destructor runs on unwinding.
  [[gnu::noinline]] static void lock() {
    // At exit, Python unwinds a daemon thread that asks for the GIL, which would abort the process.
    struct Park {
      bool unwinding = true;
      ~Park() {
        while (unwinding) std::this_thread::sleep_for(std::chrono::hours(1));
      }
    } park;
    PyEval_RestoreThread(state);
    park.unwinding = false;
  }

  static bool handler_raised() noexcept {
    lock();
    const bool raised = PyErr_CheckSignals() != 0;
    state = PyEval_SaveThread();
    return raised;
  }

  static inline thread_local PyThreadState* state = nullptr;
  InterruptScope interrupts_{handler_raised};
};

}  // namespace foveal::python
