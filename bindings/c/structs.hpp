// From the C structs to the C++ ones. `name` is what errors call the argument.
#pragma once

#include <algorithm>
#include <string_view>

#include "core/error.hpp"
#include "foveal/foveal.h"
#include "foveal/ops.hpp"
#include "foveal/plan.hpp"

namespace foveal::c {

template <class T>
T& present(std::string_view name, T* pointer) {
  require(pointer != nullptr, name, " is null, but is required");
  return *pointer;
}

/// A struct from a later header is accepted as long as its new fields are zero.
template <class Struct>
const Struct& sized(std::string_view name, const Struct* pointer) {
  const size_t size = present(name, pointer).size;
  require(size >= sizeof(Struct) && size <= 4096, name, ".size is ", size,
          ", but must be the size of the struct, ", sizeof(Struct));
  const auto later =
      std::span(reinterpret_cast<const char*>(pointer), size).subspan(sizeof(Struct));
  require(std::ranges::count(later, 0) == std::ssize(later), name,
          " sets fields that this version of foveal does not have");
  return *pointer;
}

Tensor tensor(std::string_view name, const foveal_tensor* given);
std::optional<Tensor> optional_tensor(std::string_view name, const foveal_tensor* given);
Execution execution(const foveal_execution* given);
AttentionOptions options(const foveal_options* given);
AttentionTensors tensors(const foveal_attention_tensors* given);
AppendTensors tensors(const foveal_append_tensors* given);
AttentionState state(const foveal_state* given);
PageTable page_table(const foveal_keys* given);
Batch batch(const foveal_batch* given);
Heads heads(const foveal_batch* given);
Schedule schedule(const foveal_schedule* given);

}  // namespace foveal::c
