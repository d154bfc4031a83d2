#include "python/module.hpp"

#include <nanobind/stl/string_view.h>

#include "backends/cpu/ceilings.hpp"
#include "foveal/error.hpp"
#include "foveal/runtime.hpp"
#include "python/unlocked.hpp"
#include "python/view.hpp"

namespace foveal::python {
namespace {

PyObject* exception_for(ErrorCode code) {
  switch (code) {
    case ErrorCode::kUnsupportedType: return PyExc_TypeError;
    case ErrorCode::kOutOfMemory: return PyExc_MemoryError;
    case ErrorCode::kUnavailable: return PyExc_RuntimeError;
    default: return PyExc_ValueError;
  }
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kInterrupted) return;  // the signal handler's exception stands
    // The message may quote a broken file, and this format tolerates any bytes.
    PyErr_Format(exception_for(error.code()), "%s", error.what());
  }
}

void bind_runtime(nb::module_& module) {
  module.attr("MAX_THREADS") = kMaxThreads;
  module.def("version", version);
  module.def("instruction_set", instruction_set);
  module.def("threads", threads);
  module.def("set_threads", set_threads);
  module.def(
      "measure_peak",
      [](std::string_view dtype) { return cpu::measure_peak(dtype_named("dtype", dtype)); },
      nb::call_guard<Unlocked>());
  module.def(
      "measure_bandwidth",
      [](const nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>& memory) {
        return cpu::measure_bandwidth(
            {static_cast<const std::byte*>(memory.data()), memory.nbytes()});
      },
      nb::call_guard<Unlocked>());
}

}  // namespace
}  // namespace foveal::python

NB_MODULE(_native, module) {
  nanobind::set_leak_warnings(false);  // a daemon thread may hold objects at exit
  nanobind::register_exception_translator(foveal::python::translate);
  foveal::python::Unlocked::find_main_thread();
  foveal::python::bind_view(module);
  foveal::python::bind_runtime(module);
  foveal::python::bind_attention(module);
  foveal::python::bind_device(module);
  foveal::python::bind_engine(module);
  foveal::python::bind_encoder(module);
}
