#include "backends/webgpu/model/gemm.hpp"

#include "backends/gpu/epilogue.hpp"
#include "backends/webgpu/regions.hpp"

namespace foveal::webgpu {
namespace {

/// The same band of some members, at these vectors of one buffer.
void multiply_bands(const GemmCall& call, const Band& band, Range members,
                    std::span<const uint32_t> first_vectors) {
  const Gate& gate = on_device(*call.members[0]).gate;
  const Routes* routes = call.routes;
  const auto own = [&](const Tensor& x) { return routes ? with_rank(x, 3) : slice(x, 0, members); };
  const Tensor x = own(call.x);
  const Range outputs =
      Range{0, band.layout.outputs}.shift(band.first_output).intersect({0, own(call.out).shape[2]});
  if (outputs.empty()) return;
  const Tensor out = slice(own(call.out), 2, outputs);

  const auto choose = [&](const Region& region) {
    return routes ? std::nullopt
                  : axis_to_cut(region, {crop(x, region, 2), crop(out, region, 2)}, 2);
  };
  for_each_part(region_of(out), choose, [&](const Region& region) {
    const auto table =
        routes ? first_vectors : first_vectors.subspan(region[0].begin, region[0].size());
    const int64_t rows = region[1].size();
    const int64_t jobs =
        routes ? routes->jobs : region[0].size() * ceil_div(rows, job_rows(call.tiled));
    Launch launch =
        call.tiled ? Launch("weights gemm tiled_gemm") : Launch("weights gemm gemv", 64, 16);
    bind_weights(launch, band);
    launch.flag("ROUTED", routes != nullptr)
        .table(Queue::get().constants(table))
        .given("first_member", members.begin)
        .given("members", std::ssize(table))
        .given("rows", rows)
        .given("job_count", jobs)
        .given("jobs", routes ? routes->choices : 0)
        .given("choices_per_input", routes ? routes->choices_per_input : 1)
        .given("epilogue", static_cast<int>(gpu::epilogue_of(gate.kind, band.part, call.add)))
        .given_float("slope", gate.slope)
        .given_float("limit", gate.limit)
        .given_float("shift", gate.shift)
        .reads("routes", routes ? routes->order : Tensor(), Launch::Access::kElements)
        .reads("x", routes ? x : crop(x, region, 2))
        .writes("out", crop(out, region, 2))
        .run(jobs * ceil_div(outputs.size(), call.tiled ? 64 : 16));
  });
}

}  // namespace

void multiply(const GemmCall& call) {
  const int64_t count = std::ssize(call.members);
  std::vector<uint32_t> first_vectors;
  for (size_t index = 0; index < on_device(*call.members[0]).bands.size(); ++index) {
    const auto band_of = [&](int64_t member) -> const Band& {
      return on_device(*call.members[member]).bands[index];
    };
    for (Range run; run.end < count;) {
      const Band& band = band_of(run.end);
      first_vectors.clear();
      for (run.begin = run.end;
           run.end < count && band_of(run.end).buffer.data == band.buffer.data &&
           band_of(run.end).layout == band.layout;
           ++run.end) {
        first_vectors.push_back(band_of(run.end).first_vector);
      }
      multiply_bands(call, band, run, first_vectors);
    }
  }
}

void embed(const Weights& table, const Tensor& tokens, float scale, const Tensor& out) {
  const auto choose = [&](const Region& region) {
    return axis_to_cut(region, {crop(out, region)}, 1);
  };
  for_each_part(region_of(out), choose, [&](const Region& region) {
    for (const Band& band : on_device(table).bands) {
      Launch launch("weights embed");
      bind_weights(launch, band);
      launch.given("band", band.first_vector)
          .given("first_output", band.first_output)
          .given("outputs", band.layout.outputs)
          .given_float("scale", scale)
          .reads("tokens", crop(tokens, region, 1))
          .writes("out", crop(out, region))
          .run_over(crop(out, region));
    }
  });
}

}  // namespace foveal::webgpu
