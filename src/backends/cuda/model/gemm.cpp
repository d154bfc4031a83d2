#include "backends/cuda/model/gemm.hpp"

#include <algorithm>

#include "backends/cuda/model/moves.hpp"
#include "core/error.hpp"

namespace foveal::cuda {
namespace {

int narrow(int64_t count) { return static_cast<int>(count); }

/// In which tiles multiply. Float8 has scales, so no 16-bit type holds its weights exactly.
DType element_for(Format format) {
  if (!is_plain(format)) return DType::kFloat16;
  return is_float8(dtype_of(format)) ? DType::kFloat32 : dtype_of(format);
}

}  // namespace

View Gemm::prepare(const GemmCall& call, GemvArguments& gemv) {
  const Tensor& x = call.x;
  const DType dtype =
      call.kernel == Kernel::kDirect ? DType::kFloat32 : element_for(call.first.format);
  const int64_t padded = round_up(call.first.inputs, 32);
  const View given = token_view(x);
  if (call.kernel != Kernel::kDense && dtype == DType::kFloat32 && given.aligned != 0 &&
      given.size == padded) {
    if (call.norm == nullptr || !*call.norm) return given;
    if (call.kernel == Kernel::kDirect && !call.norm->bias && x.data != call.out.data) {
      gemv.gain = floats_of(call.norm->gain, 0);
      gemv.epsilon = call.norm->epsilon;
      return given;
    }
  }
  const Tensor copy = queue_.scratch(dtype, {x.shape[0], x.rank == 2 ? 1 : x.shape[1], padded});
  move_rows(queue_, {{x, call.norm}, copy});
  return token_view(copy);
}

void Gemm::multiply_dense(GemmArguments arguments, void* workspace) {
  if (!dense_library_) {
    const DeviceScope scope(queue_.device());
    dense_library_ = open_dense_library();
  }
  const int64_t outputs = round_up(arguments.matrix.outputs, 4);
  const Tensor sums = queue_.scratch(DType::kFloat32, {arguments.rows, outputs});
  queue_.add<run_dense>(DenseArguments{
      dense_library_.get(), arguments.x.data, arguments.matrix.codes, floats_of(sums, 0), workspace,
      arguments.rows, arguments.x.size, narrow(outputs), arguments.x.dtype});
  arguments.x = token_view(sums);
  queue_.add<run_epilogue>(arguments);
}

void Gemm::multiply_direct(GemvArguments gemv, std::span<const GemmArguments> parts, bool gated) {
  while (!parts.empty()) {
    size_t count = 1;
    while (count < std::min<size_t>(parts.size(), GemvArguments::kMostParts) &&
           parts[count].matrix.format == parts[0].matrix.format) {
      ++count;
    }
    std::ranges::copy(parts.first(count), gemv.parts);
    gemv.part_count = static_cast<int>(count);
    gemv.gated = gated && count == 2;
    queue_.add<run_gemv>(gemv);
    parts = parts.subspan(count);
  }
}

void Gemm::multiply(const GemmCall& call, GemmArguments arguments) {
  const DeviceWeights& first = call.first;
  void* workspace = call.kernel == Kernel::kDense ? queue_.scratch(kDenseWorkspaceBytes) : nullptr;
  GemvArguments gemv{.most_rows = narrow(call.most_rows)};
  std::vector<GemmArguments> direct;
  arguments.x = prepare(call, gemv);
  arguments.out = token_view(call.out);
  arguments.slope = first.gate.slope;
  arguments.limit = first.gate.limit;
  arguments.shift = first.gate.shift;
  for (size_t part = 0; part < first.parts.size(); ++part) {
    arguments.matrix = first.parts[part];
    arguments.matrix.outputs = std::min(arguments.matrix.outputs, arguments.out.size);
    arguments.epilogue = gpu::epilogue_of(first.gate.kind, part, call.add);
    if (!call.members.empty()) {
      const auto& [matrices, mixed] = first.table_of(queue_, call.members);
      arguments.members = static_cast<const Matrix*>(matrices.get()) + part * call.members.size();
      arguments.mixed = mixed;
    }
    switch (call.kernel) {
      case Kernel::kDirect: direct.push_back(arguments); break;
      case Kernel::kTiled: queue_.add<run_tiled_gemm>(arguments); break;
      case Kernel::kDense: multiply_dense(arguments, workspace);
    }
    if (first.gate.kind == Gate::kNone) arguments.out.data += int64_t{4} * arguments.matrix.outputs;
  }
  multiply_direct(gemv, direct, first.gate.kind != Gate::kNone);
}

void Gemm::project(const Tensor& x, const Norm& norm, const Weights& weights, const Tensor& out,
                   bool add) {
  const DeviceWeights& own = on_device(weights);
  const int64_t rows = x.shape[0];
  Kernel kernel = kernel_for(rows > kDirectRows);
  // cuBLASLt chooses its order of arithmetic by the number of rows.
  if (kernel == Kernel::kTiled && !deterministic_ &&
      std::ranges::all_of(own.parts, [&](const Matrix& part) {
        return part.format == own.format && part.bits >= 16;
      })) {
    kernel = Kernel::kDense;
  }
  multiply({x, out, own, {}, kernel, &norm, add},
           {.rows = narrow(rows), .job_count = narrow(ceil_div(rows, job_rows(kernel)))});
}

void Gemm::project_heads(const Tensor& x, Members weights, const Tensor& out) {
  const int64_t rows = x.shape[0];
  const Kernel kernel = kernel_for(rows > kDirectRows);
  const int64_t jobs = std::ssize(weights) * ceil_div(rows, job_rows(kernel));
  multiply({x, out, on_device(*weights[0]), weights, kernel},
           {.rows = narrow(rows), .job_count = narrow(jobs)});
}

void Gemm::add_experts(const Tensor& x, const Tensor& logits, const Experts& experts,
                       const Tensor& out) {
  const Routing& routing = experts.routing;
  const int count = narrow(logits.shape[1]);
  require(count <= kMostExperts, "a layer has ", count, " experts, but on CUDA may have at most ",
          kMostExperts);
  const int tokens = narrow(x.shape[0]);
  const int chosen = narrow(routing.chosen);
  const int rows = tokens * chosen;
  const Kernel kernel = kernel_for(tokens > kDirectRows && rows > kDirectRows * count);
  const int job_count = std::min(rows, rows / job_rows(kernel) + count);
  const auto take = [&]<class T>(T*& list, int64_t size) {
    list = static_cast<T*>(queue_.scratch(size * int64_t{sizeof(T)}));
  };
  Choice* choices = nullptr;
  int* order = nullptr;
  Job* jobs = nullptr;
  take(choices, rows);
  take(order, rows);
  take(jobs, job_count);
  queue_.add<run_route>(
      RouteArguments{token_view(logits), static_cast<const float*>(routing.bias.data),
                     static_cast<const float*>(routing.expert_scales.data),
                     static_cast<const int32_t*>(routing.fixed.data), choices, tokens, chosen,
                     narrow(routing.groups), narrow(routing.kept_groups), routing.scoring,
                     routing.normalized, routing.scale});
  queue_.add<run_group>(
      GroupArguments{choices, order, jobs, count, rows, job_count, job_rows(kernel)});

  const int most_rows = routing.fixed ? rows : tokens;  // a list may name an expert twice
  const auto through = [&](const WeightsList& weights, const Tensor& input, int sharing) {
    const Tensor result = queue_.scratch(DType::kFloat32, {rows, weights[0]->outputs});
    multiply({input, result, on_device(*weights[0]), weights, kernel, nullptr, false, most_rows},
             {.jobs = jobs, .order = order, .choices_per_input = sharing, .job_count = job_count});
    return result;
  };
  const Tensor results = through(experts.down, through(experts.gate_and_up, x, chosen), 1);
  queue_.add<run_mix>(MixArguments{choices, token_view(results), token_view(out), tokens, chosen});
}

}  // namespace foveal::cuda
