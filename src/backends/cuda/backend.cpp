#include "backends/backends.hpp"

#include <algorithm>

#include "backends/cuda/arguments.hpp"
#include "backends/cuda/microbatch.hpp"
#include "backends/cuda/selection.hpp"
#include "backends/gpu/strided.hpp"

namespace foveal::cuda {
namespace {

using gpu::bytes_of;

Array array_in(std::shared_ptr<void> memory, Tensor view) {
  view.data = memory.get();
  view.device = Device::kCuda;
  return {view, std::move(memory)};
}

void convert(const Tensor& from, const Tensor& to, float cap, void* stream) {
  if (count_elements(to) == 0) return;
  const std::array pair = gpu::coalesce(from, to);
  run_convert({strided(pair[0]), strided(pair[1]), count_elements(to), 1, cap}, stream);
}

/// A 16-bit type must hold the inputs exactly, and round weights no more than the output is
/// rounded.
DType element_for(const Plan& plan, const Problem& problem) {
  const auto holds = [&](DType element) {
    return std::ranges::all_of(
        std::array{&problem.q, &problem.k, &problem.v, &problem.q_rope, &problem.k_rope},
        [&](const Rows* rows) {
          return !*rows || rows->dtype == element || is_float8(rows->dtype);
        });
  };
  if (plan.rotary || problem.out.dtype == DType::kFloat32) return DType::kFloat32;
  if (holds(problem.out.dtype)) return problem.out.dtype;
  return holds(DType::kFloat16) ? DType::kFloat16 : DType::kFloat32;
}

Microbatch padded_microbatch(const Plan& plan, std::span<std::byte> buffer) {
  require(plan.padded_items > 0, "a plan_buffer needs a plan with padded_items");
  Microbatch micro = Microbatch::padded(plan);
  const size_t bytes = micro.table().bytes().size();
  require(bytes <= buffer.size(), "plan_buffer has ", buffer.size(), " bytes, but this plan needs ",
          bytes);
  require(reinterpret_cast<uintptr_t>(buffer.data()) % 8 == 0,
          "plan_buffer is at an address that is no multiple of 8");
  return micro;
}

class Backend final : public DeviceBackend {
 public:
  std::string name() const override { return device_name(); }
  void* handle() const override { return nullptr; }

  Array allocate(DType dtype, std::span<const int64_t> shape) override {
    const Tensor view(nullptr, dtype, shape);
    return array_in(cuda::allocate(std::min(count_elements(view), INT64_MAX / 8) * size_of(dtype)),
                    view);
  }

  Array scratch(DType dtype, std::span<const int64_t> shape, const Execution& execution) override {
    const Tensor view(nullptr, dtype, shape);
    return array_in(borrow(bytes_of(view), execution.stream), view);
  }

  /// A side that is not contiguous goes through a copy that is.
  void copy(const Tensor& from, const Tensor& to) override {
    if (count_elements(to) == 0) return;
    if (from.device == to.device) return convert(from, to, 0, nullptr);
    const bool up = from.device == Device::kCpu;
    const Tensor& host = up ? from : to;
    const Tensor& device = up ? to : from;
    std::vector<std::byte> gathered(gpu::contiguous(host) ? 0 : bytes_of(host));
    const Tensor near =
        gathered.empty() ? host : Tensor(gathered.data(), to.dtype, shape_of(to).sizes);
    const Array far =
        gpu::contiguous(device) ? Array{device} : scratch(to.dtype, shape_of(to).sizes, {});
    if (up) {
      if (!gathered.empty()) gpu::copy_on_host(host, near);
      copy_bytes(far.data, near.data, bytes_of(to));
      if (far) convert(far, device, 0, nullptr);
    } else {
      if (far) convert(device, far, 0, nullptr);
      copy_bytes(near.data, far.data, bytes_of(to));
      if (!gathered.empty()) gpu::copy_on_host(near, host);
    }
  }

  void synchronize() override { synchronize_device(); }

  void attend(const Plan& plan, const Problem& problem, const Execution& execution) override {
    const DType element = element_for(plan, problem);
    void* stream = execution.stream;
    const auto run = [&](const Microbatch& micro, const void* table) {
      const std::shared_ptr<void> states = borrow(micro.state_bytes(), stream);
      const Launches launches = micro.launches(problem, element, table, states.get());
      for (const AttentionArguments& each : launches.attention) run_attention(each, stream);
      run_finish(launches.finish, stream);
    };
    if (!execution.plan_buffer.empty()) {
      return run(padded_microbatch(plan, execution.plan_buffer), execution.plan_buffer.data());
    }
    for (const Microbatch& micro : Microbatch::divide(plan, element, false)) {
      run(micro, micro.table().send(stream).get());
    }
  }

  void select_keys(const Plan& plan, const Selection& selection,
                   const Execution& execution) override {
    void* stream = execution.stream;
    const SelectionTable own(plan);
    const std::shared_ptr<void> table = own.table().send(stream);
    const std::shared_ptr<void> scores = borrow(own.score_bytes(), stream);
    own.for_each_launch(selection, table.get(), scores.get(),
                        [&](const SelectArguments& each) { run_select(each, stream); });
  }

  void apply_delta_rule(const DeltaProblem& problem, const Execution& execution) override {
    for (const gpu::DeltaRound& round : gpu::rounds_of(problem.jobs, false)) {
      Table table;
      table.add(round.jobs);
      const std::shared_ptr<void> jobs = table.send(execution.stream);
      const std::shared_ptr<void> records = borrow(record_bytes(problem, round), execution.stream);
      run_delta(delta_arguments(problem, round, jobs.get(), records.get()), execution.stream);
    }
  }

  void append(const Append& job, const Execution& execution) override {
    Table table;
    const auto slots = table.add(job.slots);
    const std::shared_ptr<void> sent = table.send(execution.stream);
    run_append({view_of(job.source), view_of(job.cache), slots.in(sent.get()),
                std::ssize(job.slots), job.heads, job.page_size, job.factor},
               execution.stream);
  }

  void classify_mask(const Tensor& mask, const Tensor& tiles, const Execution& execution) override {
    run_classify({strided(mask), strided(tiles), count_elements(tiles)}, execution.stream);
  }

  void merge_states(std::span<const AttentionState> states, const AttentionState& result,
                    const Execution& execution) override {
    const auto of = [](const AttentionState& state) {
      return StridedState{strided(state.out), strided(state.lse)};
    };
    std::vector<StridedState> list(states.size());
    std::ranges::transform(states, list.begin(), of);
    Table table;
    const auto place = table.add(list);
    const std::shared_ptr<void> sent = table.send(execution.stream);
    run_merge({place.in(sent.get()), of(result), std::ssize(list), count_elements(result.lse)},
              execution.stream);
  }

  void softcap(const Tensor& x, float cap, const Tensor& out, const Execution& execution) override {
    convert(x, out, cap, execution.stream);
  }
};

}  // namespace

DeviceBackend& backend() {
  require_device();
  static auto* const backend = new Backend;
  return *backend;
}

void upload(const Plan& plan, const Execution& execution) {
  require_device();
  const Microbatch micro = padded_microbatch(plan, execution.plan_buffer);
  const std::span bytes = micro.table().bytes();
  send_words(bytes.data(), std::ssize(bytes), execution.plan_buffer.data(), execution.stream);
}

}  // namespace foveal::cuda
