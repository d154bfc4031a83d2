#include <cstdio>
#include <cstring>

#include "c/status.hpp"
#include "c/structs.hpp"
#include "foveal/device.hpp"

struct foveal_plan {
  foveal::AttentionPlan plan;
};

namespace {

namespace c = foveal::c;
using c::guarded;

static_assert(FOVEAL_INTERRUPTED == static_cast<int>(foveal::ErrorCode::kInterrupted));

thread_local std::array<char, 1024> last_error{};  // fixed, so that recording cannot fail

}  // namespace

foveal_status c::record(foveal_status status, const std::exception& error) noexcept {
  std::snprintf(last_error.data(), last_error.size(), "%s", error.what());
  return status;
}

const char* foveal_version() { return FOVEAL_VERSION; }

const char* foveal_last_error() { return last_error.data(); }

foveal_status foveal_set_threads(int32_t count) {
  return guarded([&] { foveal::set_threads(count); });
}

foveal_status foveal_attention(const foveal_attention_tensors* tensors,
                               const foveal_options* options, const foveal_tensor* key_lengths,
                               const foveal_execution* execution) {
  return guarded([&] {
    foveal::attention(c::tensors(tensors), c::options(options),
                      c::optional_tensor("key_lengths", key_lengths), c::execution(execution));
  });
}

foveal_status foveal_select_keys(const foveal_indexer_tensors* tensors,
                                 const foveal_options* options, const foveal_tensor* key_lengths,
                                 const foveal_execution* execution) {
  return guarded([&] {
    foveal::select_keys(c::tensors(tensors), c::options(options),
                        c::optional_tensor("key_lengths", key_lengths), c::execution(execution));
  });
}

foveal_status foveal_plan_create(const foveal_batch* batch, const foveal_options* options,
                                 const foveal_schedule* schedule, foveal_plan** plan) {
  return guarded([&] {
    c::present("plan", plan) = nullptr;
    *plan = new foveal_plan{
        {c::batch(batch), c::heads(batch), c::options(options), c::schedule(schedule)}};
  });
}

void foveal_plan_destroy(foveal_plan* plan) { delete plan; }

foveal_status foveal_plan_workspace_bytes(const foveal_plan* plan, size_t* bytes) {
  return guarded(
      [&] { c::present("bytes", bytes) = c::present("plan", plan).plan.workspace_bytes(); });
}

foveal_status foveal_plan_work_items(const foveal_plan* plan, foveal_work_item* items,
                                     size_t capacity, size_t* count) {
  return guarded([&] {
    const std::vector<foveal::WorkItem> all = c::present("plan", plan).plan.work_items();
    c::present("count", count) = all.size();
    if (capacity == 0) return;
    const size_t size = c::checked_size("items", items);  // the caller's, which spaces the array
    for (size_t index = 0; index < std::min(capacity, all.size()); ++index) {
      const foveal::WorkItem& item = all[index];
      const foveal_work_item copy{
          size,       item.valid,     item.level, item.request,   item.first_head,
          item.heads, item.first_row, item.rows,  item.first_key, item.keys};
      c::write_sized(copy, reinterpret_cast<char*>(items) + index * size);
    }
  });
}

foveal_status foveal_plan_upload(const foveal_plan* plan, const foveal_execution* execution) {
  return guarded([&] { c::present("plan", plan).plan.upload(c::execution(execution)); });
}

foveal_status foveal_plan_run(const foveal_plan* plan, const foveal_attention_tensors* tensors,
                              const foveal_execution* execution) {
  return guarded(
      [&] { c::present("plan", plan).plan.run(c::tensors(tensors), c::execution(execution)); });
}

foveal_status foveal_plan_select_keys(const foveal_plan* plan,
                                      const foveal_indexer_tensors* tensors,
                                      const foveal_execution* execution) {
  return guarded([&] {
    c::present("plan", plan).plan.select_keys(c::tensors(tensors), c::execution(execution));
  });
}

foveal_status foveal_append_kv(const foveal_append_tensors* tensors, const foveal_tensor* indptr,
                               const foveal_keys* pages, int32_t layout,
                               const foveal_execution* execution) {
  return guarded([&] {
    foveal::append_kv(c::tensors(tensors), c::tensor("indptr", indptr), c::page_table(pages),
                      static_cast<foveal::KvLayout>(layout), c::execution(execution));
  });
}

foveal_status foveal_classify_mask(const foveal_tensor* mask, const foveal_tensor* tiles,
                                   const foveal_execution* execution) {
  return guarded([&] {
    foveal::classify_mask(c::tensor("mask", mask), c::tensor("tiles", tiles),
                          c::execution(execution));
  });
}

foveal_status foveal_merge_states(const foveal_state* const* states, size_t count,
                                  const foveal_state* result, const foveal_execution* execution) {
  return guarded([&] {
    std::vector<foveal::AttentionState> all;
    for (const foveal_state* state : std::span(&c::present("states", states), count)) {
      all.push_back(c::state(state));
    }
    foveal::merge_states(all, c::state(result), c::execution(execution));
  });
}

foveal_status foveal_gated_delta_rule(const foveal_delta_rule* rule,
                                      const foveal_execution* execution) {
  return guarded([&] {
    const foveal_delta_rule given = c::sized("rule", rule);
    foveal::gated_delta_rule(
        {c::tensor("q", given.q), c::tensor("k", given.k), c::tensor("v", given.v),
         c::tensor("log_decay", given.log_decay), c::tensor("beta", given.beta),
         c::tensor("state", given.state), c::tensor("out", given.out)},
        {given.scale ? std::optional(*given.scale) : std::nullopt, given.normalize},
        c::execution(execution));
  });
}

foveal_status foveal_softcap(const foveal_tensor* x, double cap, const foveal_tensor* out,
                             const foveal_execution* execution) {
  return guarded([&] {
    foveal::softcap(c::tensor("x", x), cap, c::tensor("out", out), c::execution(execution));
  });
}

foveal_status foveal_webgpu_device(void** device) {
  return guarded([&] { c::present("device", device) = foveal::webgpu_device(); });
}

foveal_status foveal_copy(const foveal_tensor* from, const foveal_tensor* to) {
  return guarded([&] { foveal::copy(c::tensor("from", from), c::tensor("to", to)); });
}

foveal_status foveal_synchronize(int32_t device) {
  return guarded([&] { foveal::synchronize(static_cast<foveal::Device>(device)); });
}
