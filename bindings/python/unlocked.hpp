#pragma once

#include <nanobind/nanobind.h>

#include <thread>

#include "core/interrupt.hpp"
#include "core/os/process.hpp"

namespace foveal::python {

/// Releases the GIL for its lifetime. Long calls on the main thread, which alone runs signal
/// handlers, take it back now and then to run them, and stop if one raises.
class Unlocked {
 public:
  Unlocked() { state = PyEval_SaveThread(); }
  ~Unlocked() { lock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;

  static void find_main_thread() {
    const auto thread = nanobind::module_::import_("threading").attr("main_thread")();
    main_thread = nanobind::cast<uint64_t>(thread.attr("native_id"));
    os::on_fork_in_child([] { main_thread = PyThread_get_thread_native_id(); });
  }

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
    if (PyThread_get_thread_native_id() != main_thread) return false;
    lock();
    const bool raised = PyErr_CheckSignals() != 0;
    state = PyEval_SaveThread();
    return raised;
  }

  static inline uint64_t main_thread = 0;
  static inline thread_local PyThreadState* state = nullptr;
  InterruptScope interrupts_{handler_raised};
};

template <class Call>
auto unlocked(const Call& call) {
  const Unlocked guard;
  return call();
}

}  // namespace foveal::python
