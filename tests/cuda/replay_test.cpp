#include "engine/tiny_model.hpp"
#include "stand_in/streams.hpp"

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

}  // namespace
}  // namespace foveal
