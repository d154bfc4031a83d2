// From the C structs to the C++ ones. `name` is what errors call the argument.
#pragma once

#include <algorithm>
#include <cstring>
#include <string_view>

#include "core/arithmetic.hpp"
#include "core/error.hpp"
#include "foveal/encoder.h"
#include "foveal/ops.hpp"
#include "foveal/plan.hpp"

namespace foveal::c {

template <class T>
T& present(std::string_view name, T* pointer) {
  require(pointer != nullptr, name, " is null, but is required");
  return *pointer;
}

template <class Value>
std::vector<Value> list(std::string_view name, const Value* values, size_t count) {
  if (count == 0) return {};
  return {&present(name, values), values + count};
}

/// The size that each struct was first released with. These never change, and a new field starts at
/// or past this size: an older caller may have left anything in the tail padding.
template <class Struct>
constexpr size_t first_size(const Struct*) = delete;

#define FOVEAL_FIRST_ENDED_AT(Struct, field)                                                     \
  constexpr size_t first_size(const Struct*) {                                                   \
    return round_up(offsetof(Struct, field) + sizeof(decltype(Struct::field)), alignof(Struct)); \
  }
FOVEAL_FIRST_ENDED_AT(foveal_tensor, buffer_offset)
FOVEAL_FIRST_ENDED_AT(foveal_execution, plan_buffer_bytes)
FOVEAL_FIRST_ENDED_AT(foveal_delta_rule, normalize)
FOVEAL_FIRST_ENDED_AT(foveal_rotary, key_offset)
FOVEAL_FIRST_ENDED_AT(foveal_options, query_offset)
FOVEAL_FIRST_ENDED_AT(foveal_attention_tensors, v_scale)
FOVEAL_FIRST_ENDED_AT(foveal_indexer_tensors, out)
FOVEAL_FIRST_ENDED_AT(foveal_keys, page_size)
FOVEAL_FIRST_ENDED_AT(foveal_shared_prefix, before)
FOVEAL_FIRST_ENDED_AT(foveal_batch, rope_size)
FOVEAL_FIRST_ENDED_AT(foveal_schedule, padded_items)
FOVEAL_FIRST_ENDED_AT(foveal_work_item, keys)
FOVEAL_FIRST_ENDED_AT(foveal_append_tensors, v_scale)
FOVEAL_FIRST_ENDED_AT(foveal_state, lse)
FOVEAL_FIRST_ENDED_AT(foveal_engine_options, device)
FOVEAL_FIRST_ENDED_AT(foveal_model_info, end_token_count)
FOVEAL_FIRST_ENDED_AT(foveal_sampling, min_p)
FOVEAL_FIRST_ENDED_AT(foveal_generation, end_token_count)
FOVEAL_FIRST_ENDED_AT(foveal_encoder_options, device)
FOVEAL_FIRST_ENDED_AT(foveal_encoder_facts, warning)
FOVEAL_FIRST_ENDED_AT(foveal_encoder_text, prompt_tokens)

template <class Struct>
size_t checked_size(std::string_view name, const Struct* pointer) {
  const size_t size = present(name, pointer).size;
  require(size >= first_size(pointer) && size <= 4096 && size % alignof(Struct) == 0, name,
          ".size is ", size, ", but must be the size of the struct, ", sizeof(Struct));
  return size;
}

/// A copy, with zeros for the fields that an older caller lacks. A struct from a later header is
/// accepted as long as its new fields are zero.
template <class Struct>
Struct sized(std::string_view name, const Struct* pointer) {
  const std::span bytes(reinterpret_cast<const char*>(pointer), checked_size(name, pointer));
  const size_t known = std::min(bytes.size(), sizeof(Struct));
  require(std::ranges::count(bytes.subspan(known), 0) == std::ssize(bytes.subspan(known)), name,
          " sets fields that this version of foveal does not have");
  Struct copy{};
  std::memcpy(&copy, pointer, known);
  return copy;
}

/// Fills in a caller's struct, which has `value.size` bytes.
template <class Struct>
void write_sized(const Struct& value, void* out) {
  std::memset(out, 0, value.size);
  std::memcpy(out, &value, std::min(value.size, sizeof(Struct)));
}

Tensor tensor(std::string_view name, const foveal_tensor* given);
std::optional<Tensor> optional_tensor(std::string_view name, const foveal_tensor* given);
Execution execution(const foveal_execution* given);
AttentionOptions options(const foveal_options* given);
AttentionTensors tensors(const foveal_attention_tensors* given);
IndexerTensors tensors(const foveal_indexer_tensors* given);
AppendTensors tensors(const foveal_append_tensors* given);
AttentionState state(const foveal_state* given);
PageTable page_table(const foveal_keys* given);
Batch batch(const foveal_batch* given);
Heads heads(const foveal_batch* given);
Schedule schedule(const foveal_schedule* given);

}  // namespace foveal::c
