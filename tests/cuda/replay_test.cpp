#include "engine/tiny_model.hpp"
#include "stand_in/streams.hpp"
#include "stand_in/threads.hpp"

namespace foveal {
namespace {

using CudaModel = test::TinyModel;

TEST_F(CudaModel, DecodesByReplayingAGraph) {
  const auto reply_on = [&](Device device) {
    std::vector<int64_t> reply;
    Engine(folder, {.context = 256, .device = device})
        .generate(
            {.prompt = {1, 2, 3}, .sampling = {.temperature = 9, .seed = 1}, .max_tokens = 200},
            [&](const Progress& progress) {
              if (progress.token) reply.push_back(*progress.token);
              return true;
            });
    return reply;
  };
  const int64_t before = cuda::count_replays();
  EXPECT_EQ(reply_on(Device::kCuda), reply_on(Device::kCpu));
  EXPECT_GE(cuda::count_replays() - before, 190);
}

TEST_F(CudaModel, DecodesALayerInAtMostEightLaunches) {
  const auto launches_of_step = [&](size_t layers, Quantization quantize) {
    write(256, layers);
    Engine engine(folder,
                  {.quantize = quantize, .context = 64, .device = Device::kCuda, .draft = "none"});
    engine.submit({.prompt = {1}, .max_tokens = 3});
    engine.step();
    const int64_t before = cuda::count_launches();
    engine.step();
    return cuda::count_launches() - before;
  };
  for (const Quantization quantize :
       {Quantization::kNone, Quantization::kQ8_0, Quantization::kQ4_K}) {
    const int64_t more = launches_of_step(4, quantize) - launches_of_step(1, quantize);
    std::cout << "Launches of a layer: " << static_cast<double>(more) / 3 << '\n';
    EXPECT_LE(more, 3 * 8);
  }
}

}  // namespace
}  // namespace foveal
