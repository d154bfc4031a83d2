#include "c/structs.hpp"

namespace foveal::c {
namespace {

static_assert(FOVEAL_INT8 == static_cast<int>(DType::kInt8));
static_assert(FOVEAL_WEBGPU == static_cast<int>(Device::kWebGpu));
static_assert(FOVEAL_HND == static_cast<int>(KvLayout::kHND));

constexpr size_t kMaxPrefixLevels = 1024;  // also ends a list that runs in a circle

template <class T>
std::optional<T> optional_value(const T* pointer) {
  return pointer == nullptr ? std::nullopt : std::optional(*pointer);
}

double unless_zero(double value, double fallback) { return value == 0 ? fallback : value; }

Keys keys(const foveal_keys* given) {
  if (sized("keys", given).indices != nullptr) return page_table(given);
  return RaggedKeys{tensor("keys.indptr", given->indptr)};
}

}  // namespace

Tensor tensor(std::string_view name, const foveal_tensor* given) {
  const int rank = sized(name, given).rank;
  require(rank >= 0 && rank <= FOVEAL_MAX_RANK, name, ".rank is ", rank, ", but must be from 0 to ",
          FOVEAL_MAX_RANK);
  Tensor result(given->data, static_cast<DType>(given->dtype), std::span(given->shape).first(rank));
  result.device = static_cast<Device>(given->device);
  result.buffer_offset = given->buffer_offset;
  if (given->strides != nullptr) std::copy_n(given->strides, rank, result.strides.begin());
  return result;
}

std::optional<Tensor> optional_tensor(std::string_view name, const foveal_tensor* given) {
  return given == nullptr ? std::nullopt : std::optional(tensor(name, given));
}

Execution execution(const foveal_execution* given) {
  if (given == nullptr) return {};
  const auto bytes = [](void* data, size_t size) {
    return std::span(static_cast<std::byte*>(data), data == nullptr ? 0 : size);
  };
  const foveal_execution& own = sized("execution", given);
  return {bytes(own.workspace, own.workspace_bytes), own.stream,
          bytes(own.plan_buffer, own.plan_buffer_bytes)};
}

AttentionOptions options(const foveal_options* given) {
  if (given == nullptr) return {};
  AttentionOptions result{
      .scale = optional_value(sized("options", given).scale),
      .causal = given->causal,
      .window = {optional_value(given->window_left), optional_value(given->window_right)},
      .query_offset = optional_tensor("query_offset", given->query_offset)};
  if (given->softcap != 0) result.softcap = given->softcap;
  if (given->rotary != nullptr) {
    const foveal_rotary& rotary = sized("rotary", given->rotary);
    result.rotary = {unless_zero(rotary.theta, Rotary().theta), unless_zero(rotary.scale, 1),
                     rotary.interleaved,
                     optional_tensor("rotary.query_offset", rotary.query_offset),
                     optional_tensor("rotary.key_offset", rotary.key_offset)};
  }
  return result;
}

AttentionTensors tensors(const foveal_attention_tensors* given) {
  return {.q = tensor("q", sized("tensors", given).q),
          .k = tensor("k", given->k),
          .v = tensor("v", given->v),
          .out = tensor("out", given->out),
          .lse = optional_tensor("lse", given->lse),
          .mask = optional_tensor("mask", given->mask),
          .mask_tiles = optional_tensor("mask_tiles", given->mask_tiles),
          .alibi_slopes = optional_tensor("alibi_slopes", given->alibi_slopes),
          .sinks = optional_tensor("sinks", given->sinks),
          .q_rope = optional_tensor("q_rope", given->q_rope),
          .k_rope = optional_tensor("k_rope", given->k_rope),
          .k_scale = unless_zero(given->k_scale, 1),
          .v_scale = unless_zero(given->v_scale, 1)};
}

AppendTensors tensors(const foveal_append_tensors* given) {
  return {.k = tensor("k", sized("tensors", given).k),
          .v = tensor("v", given->v),
          .k_cache = tensor("k_cache", given->k_cache),
          .v_cache = tensor("v_cache", given->v_cache),
          .k_scale = unless_zero(given->k_scale, 1),
          .v_scale = unless_zero(given->v_scale, 1)};
}

AttentionState state(const foveal_state* given) {
  return {tensor("out", sized("state", given).out), tensor("lse", given->lse)};
}

PageTable page_table(const foveal_keys* given) {
  return {tensor("keys.indptr", sized("keys", given).indptr),
          tensor("keys.indices", given->indices),
          tensor("keys.last_page_lengths", given->last_page_lengths), given->page_size};
}

Batch batch(const foveal_batch* given) {
  Batch result{.query_indptr = tensor("query_indptr", sized("batch", given).query_indptr),
               .keys = keys(given->keys),
               .layout = static_cast<KvLayout>(given->layout)};
  for (const foveal_shared_prefix* level = given->prefix; level != nullptr; level = level->before) {
    require(result.prefixes.size() < kMaxPrefixLevels, "prefix has more than ", kMaxPrefixLevels,
            " levels");
    result.prefixes.push_back(
        {tensor("prefix.request_indptr", sized("prefix", level).request_indptr),
         keys(level->keys)});
  }
  std::ranges::reverse(result.prefixes);
  return result;
}

Heads heads(const foveal_batch* given) {
  return {sized("batch", given).query_heads, given->kv_heads, given->head_size, given->value_size,
          given->rope_size};
}

Schedule schedule(const foveal_schedule* given) {
  if (given == nullptr) return {};
  return {!sized("schedule", given).no_split_kv, given->chunk_size, given->padded_items,
          given->threads};
}

}  // namespace foveal::c
