// What is particular to WebGPU. Its attention is tested by the suite that all backends share.
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>
#include <thread>

#include "attention/scenario.hpp"
#include "backends/backends.hpp"
#include "backends/webgpu/queue.hpp"
#include "engine/tiny_model.hpp"
#include "foveal/foveal.h"
#include "foveal/ops.hpp"
#include "support/blocks.hpp"
#include "support/errors.hpp"
#include "support/mirror.hpp"

namespace foveal {
namespace {

using enum DType;
using test::Front;
using webgpu::Gpu;

/// Limits so small that these small calls must be cut in every way.
class WebGpuSplit : public testing::Test {
 protected:
  WebGpuSplit() {
    Gpu::get().binding_bytes = 16 << 10;
    Gpu::get().axis_groups = 19;
  }
  ~WebGpuSplit() override { Gpu::get() = before_; }

 private:
  const Gpu before_ = Gpu::get();
};

TEST_F(WebGpuSplit, Attention) {
  for (const Front front : {Front::kDense, Front::kRagged, Front::kPaged}) {
    for (const int64_t queries : {2, 45}) {
      test::Scenario scenario{.sequences = {{queries, 700}, {queries, 300, 1}},
                              .heads = {4, 2, 24, 32},
                              .options = {.causal = true},
                              .sinks = {1, 2, 3, 4},
                              .mask_has_heads = true,
                              .front = front};
      scenario.mask = [](int64_t head, int64_t query, int64_t key) {
        return (head + query / 16 + key / 100) % 3 == 0 ? -INFINITY : 0;
      };
      if (front != Front::kDense) scenario.prefix_lengths = {130};
      EXPECT_TRUE(meets_contract(scenario)) << static_cast<int>(front) << ", " << queries;
      scenario.listed = 90;
      EXPECT_TRUE(meets_contract(scenario)) << static_cast<int>(front) << ", lists, " << queries;
    }
  }
}

TEST_F(WebGpuSplit, AppendToShuffledPages) {
  std::vector<float> tokens(300 * 2 * 16);
  std::iota(tokens.begin(), tokens.end(), 0);
  std::vector<int32_t> pages(75);
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::shuffle(pages, std::mt19937(1));
  const std::vector<int32_t> counts{0, 300, 0, 75, 4};
  const auto part = [&](size_t first, size_t size) {
    return Tensor::of(std::span(counts).subspan(first, size));
  };
  const auto append = [&](auto&& place) {
    std::vector<float> cache(2 * tokens.size());
    const Tensor source = place(Tensor(tokens.data(), kFloat32, {300, 2, 16}));
    const Tensor both = place(Tensor(cache.data(), kFloat32, {75, 2 * 4, 2, 16}));
    append_kv({source, source, slice(both, 1, {0, 4}), slice(both, 1, {4, 8}), 1, 2}, part(0, 2),
              {part(2, 2), Tensor::of(pages), part(4, 1), 4});
    if constexpr (requires { place.fetch(); }) place.fetch();
    return cache;
  };
  EXPECT_EQ(append(test::Mirror()), append(std::identity()));
}

TEST_F(WebGpuSplit, CopiesAndSoftcapInPlace) {
  std::vector<float> values(int64_t{77} * 301);
  std::iota(values.begin(), values.end(), 0);
  std::vector<float> capped(values.size());
  const DeviceArray array(Device::kWebGpu, kFloat32, {301, 77});
  Tensor turned = array.tensor();
  turned.shape = {77, 301};
  turned.strides = {1, 77};
  copy({values.data(), kFloat32, {77, 301}}, turned);
  softcap(turned, 9000, turned);
  copy(turned, {capped.data(), kFloat32, {77, 301}});
  for (size_t index = 0; index < values.size(); ++index) {
    ASSERT_NEAR(capped[index], 9000 * std::tanh(values[index] / 9000), 1e-2);
  }
}

class WebGpuWeights : public WebGpuSplit, public testing::WithParamInterface<int> {};

/// tests/python holds the CPU's decoding to that of the gguf package.
TEST_P(WebGpuWeights, DecodeAsOnTheCpuAndMultiplyAsInFloat64) {
  constexpr int64_t kInputs = 512;
  constexpr int64_t kOutputs = 83;
  constexpr int64_t kRows = 37;
  const auto format = static_cast<Format>(GetParam());
  const FormatTraits& traits = traits_of(format);
  const int64_t row_bytes = kInputs / traits.block * traits.block_bytes;
  std::mt19937 random(1);
  std::vector<std::byte> bytes(kOutputs * row_bytes);
  for (size_t index = 0; index < bytes.size(); ++index) {  // every number among them is finite
    const bool exponent = format == Format::kMxfp4 && index % 17 == 0;
    const uint32_t bits =
        is_plain(format) ? (random() | 0x20) & 0xbf : random() & (index % 2 ? 0xbf : 0xff);
    bytes[index] = static_cast<std::byte>(exponent ? 120 + random() % 8 : bits);
  }
  const Projection stored{test::matrix_of(format, kOutputs, kInputs, bytes), format};
  std::vector<int64_t> all(kOutputs);
  std::iota(all.begin(), all.end(), 0);
  const auto decode = [&](ModelBackend& backend) {
    const Array tokens = backend.allocate(kInt64, {kOutputs});
    const Array out = backend.allocate(kFloat32, {kOutputs, kInputs});
    backend.write(Tensor::of(all), tokens);
    backend.embed(*backend.pack({&stored, 1}, {}, Residence::kCopied), tokens, 1, out);
    const std::span<float> values = backend.read(out);
    return std::vector(values.begin(), values.end());
  };
  const auto backend = webgpu::make_model_backend(false);
  const std::vector<float> weights = decode(*cpu::make_model_backend());
  const std::vector<float> decoded = decode(*backend);
  const float largest = std::ranges::max(weights);
  for (size_t index = 0; index < weights.size(); ++index) {
    ASSERT_NEAR(decoded[index], weights[index], 2e-7 * largest);
  }

  std::vector<float> values(kRows * kInputs);
  std::ranges::generate(values, [&] { return static_cast<float>(random() % 2001) / 1000 - 1; });
  const Array x = backend->allocate(kFloat32, {kRows, kInputs});
  backend->write({values.data(), kFloat32, {kRows, kInputs}}, x);
  const auto packed = backend->pack({&stored, 1}, {}, Residence::kCopied);
  for (const int64_t rows : {int64_t{2}, kRows}) {
    const Array out = backend->allocate(kFloat32, {rows, kOutputs});
    backend->project(slice(x, 0, {0, rows}), {}, *packed, out, false);
    for (int64_t index = 0; const float got : backend->read(out)) {
      double sum = 0;
      double size = 0;
      for (int64_t input = 0; input < kInputs; ++input) {
        const double term = double{values[index / kOutputs * kInputs + input]} *
                            weights[index % kOutputs * kInputs + input];
        sum += term;
        size += std::abs(term);
      }
      ASSERT_NEAR(got, sum, 1e-6 * size) << rows << " rows, at " << index;
      ++index;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Formats, WebGpuWeights,
                         testing::Range(0, static_cast<int>(Format::kInt8)));

using WebGpuModel = test::TinyModel;

TEST_F(WebGpuModel, EachStepIsOneSubmission) {
  Engine engine(folder, {.device = Device::kWebGpu});
  engine.submit({.prompt = std::vector<int64_t>(40, 3), .max_tokens = 9});
  engine.submit({.prompt = {4, 5}, .max_tokens = 5});
  for (int64_t before = webgpu::Queue::get().submissions(); !engine.step().empty();) {
    EXPECT_EQ(webgpu::Queue::get().submissions(), ++before);
  }
}

TEST_F(WebGpuModel, ALongStepIsSubmittedInParts) {
  std::vector<int64_t> tokens(100);
  std::ranges::generate(tokens, [&] { return random() % kVocabulary; });
  const std::vector<float> wanted = Engine(folder).logits(tokens);
  Engine engine(folder, {.device = Device::kWebGpu});
  const double usual = std::exchange(Gpu::get().most_multiplies, 20000);
  const ScopeExit restoring([&] { Gpu::get().most_multiplies = usual; });
  const int64_t before = webgpu::Queue::get().submissions();
  for (size_t index = 0; const float got : engine.logits(tokens))
    ASSERT_NEAR(got, wanted[index++], 1e-3);
  // Each submission ends with the dispatch that passes the limit.
  EXPECT_GE(webgpu::Queue::get().submissions() - before, 100 * 7 * kWidth * kWidth / 40000);
}

TEST_F(WebGpuModel, TheContextIsWhatABindingHolds) {
  const int64_t before = std::exchange(Gpu::get().binding_bytes, 3 * 64 * 40 * 4);
  const ScopeExit restoring([&] { Gpu::get().binding_bytes = before; });
  Engine engine(folder, {.device = Device::kWebGpu});
  EXPECT_EQ(engine.info().context, 3 * 64);
  std::vector<int64_t> tokens(3 * 64);
  std::ranges::generate(tokens, [&] { return random() % kVocabulary; });
  const std::vector<float> wanted = Engine(folder).logits(tokens);
  for (size_t index = 0; const float got : engine.logits(tokens))
    ASSERT_NEAR(got, wanted[index++], 1e-3);
  EXPECT_TRUE(test::refuses([&] { Engine(folder, {.context = 200, .device = Device::kWebGpu}); },
                            {"200 tokens", "one layer's cache"}));
}

TEST(WebGpu, TakesTheBuffersOfACProgram) {
  void* device = nullptr;
  ASSERT_EQ(foveal_webgpu_device(&device), FOVEAL_OK);
  const WGPUBufferDescriptor descriptor{
      .usage = WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst,
      .size = 20};
  const webgpu::Owned<WGPUBufferImpl> buffer(
      webgpu::wgpu().DeviceCreateBuffer(static_cast<WGPUDevice>(device), &descriptor),
      webgpu::wgpu().BufferRelease);
  float values[] = {0, 1, 2, 6,
                    -1};  // a query, three keys that are also the values, and the result
  const auto part = [&](int64_t first, int64_t count) {
    return foveal_tensor{sizeof(foveal_tensor), buffer.get(), FOVEAL_FLOAT32, FOVEAL_WEBGPU, 4,
                         {1, 1, count, 1},      nullptr,      4 * first};
  };
  const foveal_tensor host{sizeof(host), values, FOVEAL_FLOAT32, FOVEAL_CPU, 4, {1, 1, 5, 1}};
  const foveal_tensor whole = part(0, 5);
  const foveal_tensor q = part(0, 1);
  const foveal_tensor out = part(4, 1);
  foveal_tensor kv = part(1, 3);
  const foveal_attention_tensors tensors{sizeof(tensors), &q, &kv, &kv, &out};
  ASSERT_EQ(foveal_copy(&host, &whole), FOVEAL_OK);
  ASSERT_EQ(foveal_attention(&tensors, nullptr, nullptr, nullptr), FOVEAL_OK)
      << foveal_last_error();
  ASSERT_EQ(foveal_synchronize(FOVEAL_WEBGPU), FOVEAL_OK);
  ASSERT_EQ(foveal_copy(&whole, &host), FOVEAL_OK);
  EXPECT_FLOAT_EQ(values[4], 3);

  kv = part(5, 3);
  EXPECT_EQ(foveal_attention(&tensors, nullptr, nullptr, nullptr), FOVEAL_INVALID_ARGUMENT);
  EXPECT_NE(std::string_view(foveal_last_error()).find("WGPUBuffer has 20"),
            std::string_view::npos);
}

TEST(WebGpu, ThreadsShareTheQueue) {
  const auto check = [](float value) {
    const DeviceArray array(Device::kWebGpu, kFloat32, {1});
    for (int round = 0; round < 20; ++round) {
      float result = 0;
      copy({&value, kFloat32, {1}}, array.tensor());
      softcap(array.tensor(), 4, array.tensor());
      copy(array.tensor(), {&result, kFloat32, {1}});
      EXPECT_NEAR(result, 4 * std::tanh(value / 4), 1e-6);
    }
  };
  const std::array threads{std::jthread(check, 1), std::jthread(check, 2), std::jthread(check, 3)};
}

TEST(WebGpu, AnArrayPastTheLimitIsRefused) {
  EXPECT_TRUE(test::refuses([] { DeviceArray(Device::kWebGpu, kFloat32, {1 << 24, 1 << 24}); },
                            {"larger than", "one buffer"}));
}

TEST(WebGpu, ALostDeviceIsAnError) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto lose = [] {
    const DeviceArray array(Device::kWebGpu, kFloat32, {4});
    const auto cap = [&] { softcap(array.tensor(), 4, array.tensor()); };
    cap();
    webgpu::wgpu().DeviceDestroy(Gpu::get().device);
    const bool told = test::refuses(cap, {"lost"}) &&
                      test::refuses([] { synchronize(Device::kWebGpu); }, {"lost"});
    std::_Exit(told ? 0 : 1);
  };
  EXPECT_EXIT(lose(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace foveal
