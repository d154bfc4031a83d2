// Moving elements on the device, and to and from it. Tensors have the same shape and any strides.
#pragma once

#include "core/problem.hpp"

namespace foveal::webgpu {

/// to = from * factor or, with a cap, cap * tanh(that / cap). They may be the very same view.
void convert(const Tensor& from, const Tensor& to, float factor = 1, float cap = 0);

/// `tensor`, or a copy of it if it cannot be bound beside `written`.
FOVEAL_INTERNAL Array apart_from(const Tensor& tensor, const Tensor& written);

void append(const Append& job);

// These two keep the type, and submit.
void upload(const Tensor& host, const Tensor& to);
void download(const Tensor& from, const Tensor& host);

}  // namespace foveal::webgpu
