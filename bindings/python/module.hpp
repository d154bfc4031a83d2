#pragma once

#include <nanobind/nanobind.h>

namespace foveal::python {

void bind_attention(nanobind::module_& module);
void bind_device(nanobind::module_& module);
void bind_encoder(nanobind::module_& module);
void bind_engine(nanobind::module_& module);

}  // namespace foveal::python
