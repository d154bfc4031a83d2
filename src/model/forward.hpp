#pragma once

#include "model/profile.hpp"
#include "model/step.hpp"

namespace foveal {

/// One forward pass: the backend's ops, with memory for their results and a record of their time.
class Forward {
 public:
  /// Rows are an odd number of cache lines apart, so that a column falls in many cache sets.
  static constexpr int64_t row_floats(int64_t features) {
    return (ceil_div(features, 16) | 1) * 16;
  }

  Forward(ModelBackend& backend, const Step& step, const Tensor& memory, int64_t width,
          Profile* profile)
      : backend(backend), step(step), memory_(memory), profile_(profile) {
    residual = keep(width);
  }

  /// Goes on with only these rows of `whole`, which are the tokens of `step`.
  Forward(Forward& whole, const Step& step, const Tensor& rows);

  /// What a block takes lasts until the next one starts.
  void start_block() { used_ = block_start_; }
  Tensor take(int64_t rows, int64_t features);
  /// A row for each token, which lasts for the step. It comes before all that its block takes.
  Tensor keep(int64_t features);

  void embed(const Weights& table, float scale, const Tensor& out);
  void blend(const Blend& how, const Tensor& out);
  Tensor normalize(const Tensor& x, const Norm& norm);
  Tensor project(std::string_view name, const Tensor& x, const Norm& norm, const Weights& weights);
  void project_into(std::string_view name, const Tensor& x, const Norm& norm,
                    const Weights& weights, const Tensor& out, bool add = false);
  void project_heads(std::string_view name, const Tensor& x,
                     std::span<const std::shared_ptr<Weights>> weights, const Tensor& out);
  /// residual = scale * (residual + norm(x W)), with a scale only after a norm.
  void add_to_residual(std::string_view name, const Tensor& x, const Weights& weights,
                       const Norm& norm = {}, float scale = 1);
  void add_experts(const Tensor& x, const Tensor& logits, const Experts& experts,
                   const Tensor& out);
  void store(const HeadParts& keys, const Tensor& values, const Tensor& slots, const Cache& cache);
  void attend(const Plan& plan, const HeadParts& queries, const Cache& cache, const Array& sinks,
              const Tensor& out);
  void apply_delta_rule(const DeltaProblem& problem);
  void sum_over_ranks(const Tensor& x);
  void gather_from_ranks(const Tensor& x);

  template <class Op>
  void timed(std::string_view name, const Op& op) {
    record(profile_, {name}, op);
  }

  ModelBackend& backend;
  const Step& step;
  Tensor tokens, residual;
  const Tensor* rows = nullptr;  // of what earlier blocks kept, if not all

 private:
  Tensor memory_;
  Profile* profile_;
  int64_t used_ = 0;
  int64_t block_start_ = 0;
};

/// [tokens, heads, size], from feature `first` of [tokens, features] on.
Tensor heads_of(const Tensor& x, int64_t heads, int64_t size, int64_t first = 0);

/// Copies indices to the start of an array, and gives that part of it.
Tensor upload(ModelBackend& backend, std::span<const int64_t> values, const Tensor& array);

}  // namespace foveal
