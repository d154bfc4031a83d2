// Capturing a run in a graph, which fails if anything in it waits.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "backends/cuda/runtime.hpp"
#include "foveal/device.hpp"
#include "foveal/plan.hpp"
#include "support/errors.hpp"

namespace foveal {
namespace {

constexpr int64_t kPages = 400;
constexpr int64_t kPageSize = 16;
constexpr Heads kHeads{6, 2, 32};

struct Twins {
  Twins(std::initializer_list<int64_t> shape, std::mt19937& random)
      : values(std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies())),
        host(values.data(), DType::kFloat32, shape),
        device(Device::kCuda, DType::kFloat32, shape) {
    std::ranges::generate(values, [&] { return std::normal_distribution<float>()(random); });
    copy(host, device.tensor());
  }

  std::vector<float> values;
  Tensor host;
  DeviceArray device;
};

class CudaGraph : public testing::Test {
 protected:
  /// Three queries in all.
  AttentionPlan plan_for(std::vector<int64_t> query_indptr, const std::vector<int64_t>& lengths,
                         int64_t padded_items = 24) {
    std::vector<int64_t> indptr{0};
    std::vector<int64_t> last;
    for (const int64_t length : lengths) {
      indptr.push_back(indptr.back() + (length + kPageSize - 1) / kPageSize);
      last.push_back((length - 1) % kPageSize + 1);
    }
    std::vector<int64_t> pages(kPages);
    std::iota(pages.begin(), pages.end(), 0);
    std::ranges::shuffle(pages, random);
    const PageTable table{Tensor::of(indptr), Tensor::of(pages), Tensor::of(last), kPageSize};
    return {{Tensor::of(query_indptr), table},
            kHeads,
            {.causal = true, .rotary = Rotary{}},
            {.padded_items = padded_items}};
  }

  std::shared_ptr<void> capture(const AttentionPlan& plan, const Execution& where) {
    const AttentionTensors tensors{q.device.tensor(), k.device.tensor(), k.device.tensor(),
                                   out.device.tensor()};
    return cuda::capture(stream.get(), [&] { plan.run(tensors, where); });
  }

  void expect_replay_to_follow(const std::shared_ptr<void>& graph, const AttentionPlan& plan) {
    cuda::replay(graph.get(), stream.get());
    cuda::synchronize_stream(stream.get());
    copy(out.device.tensor(), out.host);
    const std::vector<float> got = out.values;
    plan.run({q.host, k.host, k.host, out.host});
    for (size_t index = 0; index < got.size(); ++index) {
      ASSERT_NEAR(got[index], out.values[index], 1e-5);
    }
  }

  std::mt19937 random{1};
  Twins q{{3, 6, 32}, random}, k{{kPages, kPageSize, 2, 32}, random}, out{{3, 6, 32}, random};
  std::shared_ptr<void> stream = cuda::make_stream();
  DeviceArray buffer{Device::kCuda, DType::kUint8, {8192}};
  Execution execution{.stream = stream.get(),
                      .plan_buffer = {static_cast<std::byte*>(buffer.tensor().data), 8192}};
};

TEST_F(CudaGraph, KeepsThePlanThatItCaptured) {
  const AttentionPlan plan = plan_for({0, 1, 3}, {700, 40}, 0);
  expect_replay_to_follow(capture(plan, {.stream = stream.get()}), plan);
}

TEST_F(CudaGraph, FollowsThePlanInItsBuffer) {
  const auto graph = capture(plan_for({0, 1, 2, 3}, {5, 1, 9}), execution);
  for (const AttentionPlan& plan : {plan_for({0, 1, 2, 3}, {4000, 17, 1500}),
                                    plan_for({0, 3}, {300}), plan_for({0, 2, 2, 3}, {2, 64, 0})}) {
    plan.upload(execution);
    expect_replay_to_follow(graph, plan);
  }
}

TEST_F(CudaGraph, MistakesAreNamed) {
  const auto upload = [&](int64_t items) {
    plan_for({0, 1, 2, 3}, {5, 1, 9}, items).upload(execution);
  };
  EXPECT_TRUE(test::refuses([&] { upload(0); }, {"needs a plan with padded_items"}));
  EXPECT_TRUE(test::refuses([&] { upload(5); }, {"needs at least 6"}));
  EXPECT_TRUE(test::refuses([&] { upload(200); }, {"plan_buffer has 8192 bytes"}));
}

}  // namespace
}  // namespace foveal
