#include "c/structs.hpp"

namespace foveal::c {
namespace {

static_assert(FOVEAL_INT4 == static_cast<int>(DType::kInt4));
static_assert(FOVEAL_WEBGPU == static_cast<int>(Device::kWebGpu));
static_assert(FOVEAL_HND == static_cast<int>(KvLayout::kHND));

constexpr size_t kMaxPrefixLevels = 1024;  // also ends a list that runs in a circle

template <class T>
std::optional<T> optional_value(const T* pointer) {
  return pointer == nullptr ? std::nullopt : std::optional(*pointer);
}

double unless_zero(double value, double fallback) { return value == 0 ? fallback : value; }

Keys keys(const foveal_keys* pointer) {
  const foveal_keys given = sized("keys", pointer);
  if (given.indices != nullptr) return page_table(pointer);
  return RaggedKeys{tensor("keys.indptr", given.indptr)};
}

}  // namespace

Tensor tensor(std::string_view name, const foveal_tensor* pointer) {
  const foveal_tensor given = sized(name, pointer);
  const int rank = given.rank;
  require(rank >= 0 && rank <= FOVEAL_MAX_RANK, name, ".rank is ", rank, ", but must be from 0 to ",
          FOVEAL_MAX_RANK);
  Tensor result(given.data, static_cast<DType>(given.dtype), std::span(given.shape).first(rank));
  result.device = static_cast<Device>(given.device);
  result.buffer_offset = given.buffer_offset;
  if (given.strides != nullptr) std::copy_n(given.strides, rank, result.strides.begin());
  return result;
}

std::optional<Tensor> optional_tensor(std::string_view name, const foveal_tensor* given) {
  return given == nullptr ? std::nullopt : std::optional(tensor(name, given));
}

Execution execution(const foveal_execution* pointer) {
  if (pointer == nullptr) return {};
  const foveal_execution given = sized("execution", pointer);
  const auto bytes = [](void* data, size_t size) {
    return std::span(static_cast<std::byte*>(data), data == nullptr ? 0 : size);
  };
  return {bytes(given.workspace, given.workspace_bytes), given.stream,
          bytes(given.plan_buffer, given.plan_buffer_bytes)};
}

AttentionOptions options(const foveal_options* pointer) {
  if (pointer == nullptr) return {};
  const foveal_options given = sized("options", pointer);
  AttentionOptions result{
      .scale = optional_value(given.scale),
      .causal = given.causal,
      .window = {optional_value(given.window_left), optional_value(given.window_right)},
      .query_offset = optional_tensor("query_offset", given.query_offset)};
  if (given.softcap != 0) result.softcap = given.softcap;
  if (given.rotary != nullptr) {
    const foveal_rotary rotary = sized("rotary", given.rotary);
    result.rotary = {unless_zero(rotary.theta, Rotary().theta), unless_zero(rotary.scale, 1),
                     rotary.interleaved,
                     optional_tensor("rotary.query_offset", rotary.query_offset),
                     optional_tensor("rotary.key_offset", rotary.key_offset)};
  }
  return result;
}

AttentionTensors tensors(const foveal_attention_tensors* pointer) {
  const foveal_attention_tensors given = sized("tensors", pointer);
  return {.q = tensor("q", given.q),
          .k = tensor("k", given.k),
          .v = tensor("v", given.v),
          .out = tensor("out", given.out),
          .lse = optional_tensor("lse", given.lse),
          .mask = optional_tensor("mask", given.mask),
          .mask_tiles = optional_tensor("mask_tiles", given.mask_tiles),
          .alibi_slopes = optional_tensor("alibi_slopes", given.alibi_slopes),
          .sinks = optional_tensor("sinks", given.sinks),
          .q_rope = optional_tensor("q_rope", given.q_rope),
          .k_rope = optional_tensor("k_rope", given.k_rope),
          .k_scale = unless_zero(given.k_scale, 1),
          .v_scale = unless_zero(given.v_scale, 1),
          .key_indices = optional_tensor("key_indices", given.key_indices)};
}

IndexerTensors tensors(const foveal_indexer_tensors* pointer) {
  const foveal_indexer_tensors given = sized("tensors", pointer);
  return {tensor("q", given.q), tensor("k", given.k), optional_tensor("weights", given.weights),
          tensor("out", given.out)};
}

AppendTensors tensors(const foveal_append_tensors* pointer) {
  const foveal_append_tensors given = sized("tensors", pointer);
  return {.k = tensor("k", given.k),
          .v = tensor("v", given.v),
          .k_cache = tensor("k_cache", given.k_cache),
          .v_cache = tensor("v_cache", given.v_cache),
          .k_scale = unless_zero(given.k_scale, 1),
          .v_scale = unless_zero(given.v_scale, 1)};
}

AttentionState state(const foveal_state* pointer) {
  const foveal_state given = sized("state", pointer);
  return {tensor("out", given.out), tensor("lse", given.lse)};
}

PageTable page_table(const foveal_keys* pointer) {
  const foveal_keys given = sized("keys", pointer);
  return {tensor("keys.indptr", given.indptr), tensor("keys.indices", given.indices),
          tensor("keys.last_page_lengths", given.last_page_lengths), given.page_size};
}

Batch batch(const foveal_batch* pointer) {
  const foveal_batch given = sized("batch", pointer);
  Batch result{.query_indptr = tensor("query_indptr", given.query_indptr),
               .keys = keys(given.keys),
               .layout = static_cast<KvLayout>(given.layout)};
  for (const foveal_shared_prefix* next = given.prefix; next != nullptr;) {
    require(result.prefixes.size() < kMaxPrefixLevels, "prefix has more than ", kMaxPrefixLevels,
            " levels");
    const foveal_shared_prefix level = sized("prefix", next);
    result.prefixes.push_back(
        {tensor("prefix.request_indptr", level.request_indptr), keys(level.keys)});
    next = level.before;
  }
  std::ranges::reverse(result.prefixes);
  return result;
}

Heads heads(const foveal_batch* pointer) {
  const foveal_batch given = sized("batch", pointer);
  return {given.query_heads, given.kv_heads, given.head_size, given.value_size, given.rope_size};
}

Schedule schedule(const foveal_schedule* pointer) {
  if (pointer == nullptr) return {};
  const foveal_schedule given = sized("schedule", pointer);
  return {!given.no_split_kv, given.chunk_size, given.padded_items, given.threads};
}

}  // namespace foveal::c
