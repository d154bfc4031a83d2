#pragma once

#include "backends/webgpu/model/weights.hpp"

namespace foveal::webgpu {

/// The choices of experts, as group_choices.wgsl leaves them. Choice c is row c of the output.
struct Routes {
  Tensor order;
  int64_t choices;
  int64_t jobs;
  int64_t choices_per_input;
};

struct GemmCall {
  Tensor x, out;  // [members, rows, features], or [rows, features] if routed
  std::span<const Weights* const> members;
  bool tiled = false;
  bool add = false;  // never with a gate
  const Routes* routes = nullptr;
};

inline std::vector<const Weights*> pointers_to(std::span<const std::shared_ptr<Weights>> list) {
  std::vector<const Weights*> pointers(list.size());
  std::ranges::transform(list, pointers.begin(), [](const auto& weights) { return weights.get(); });
  return pointers;
}

/// With more rows for the same weights, decoding them once into workgroup memory is faster.
inline constexpr int64_t kMostDirectRows = 4;

/// Of one workgroup.
constexpr int64_t job_rows(bool tiled) { return tiled ? 32 : 1; }

void multiply(const GemmCall& call);

/// Routes on the device, so that a step needs no word from it. See ModelBackend::add_experts.
void add_experts(const Tensor& x, const Tensor& logits, const Experts& experts, const Tensor& out,
                 bool deterministic);

/// `tokens` is int32 [count, 1].
void embed(const Weights& table, const Tensor& tokens, float scale, const Tensor& out);

}  // namespace foveal::webgpu
