#include "backends/webgpu/model/gemm.hpp"

#include "backends/gpu/epilogue.hpp"
#include "backends/webgpu/regions.hpp"

namespace foveal::webgpu {
namespace {

/// Reading a weight takes about as long as multiplying it so often.
constexpr int64_t kLeastRows = 16;

bool takes_byte_dots(const GemmCall& call, Format format) {
  return Gpu::get().has_byte_dots && !call.tiled && is_block(format) &&
         traits_of(format).table.empty();
}

Array digits_of(const Tensor& x) {
  Tensor pieces = x;
  pieces.shape[x.rank - 1] = round_up(x.shape[x.rank - 1], 32);
  Array digits = Queue::get().scratch(DType::kFloat32, shape_of(pieces).sizes);
  pieces.shape[x.rank - 1] /= 4;
  Launch("digits", 64).reads("x", x).writes("out", digits).run_over(pieces);
  return digits;
}

/// The same band of some members, at these vectors of one buffer. `digits` are made at first need.
void multiply_bands(const GemmCall& call, const Band& band, Range members,
                    std::span<const uint32_t> first_vectors, Array& digits) {
  const bool in_bytes = takes_byte_dots(call, band.layout.format) && fits(call.x);
  if (in_bytes && !digits) digits = digits_of(call.x);
  const Gate& gate = on_device(*call.members[0]).gate;
  const Routes* routes = call.routes;
  const auto own = [&](const Tensor& x) { return routes ? with_rank(x, 3) : slice(x, 0, members); };
  const Tensor x = own(in_bytes ? digits : call.x);
  const Range outputs =
      Range{0, band.layout.outputs}.shift(band.first_output).intersect({0, own(call.out).shape[2]});
  if (outputs.empty()) return;
  const Tensor out = slice(own(call.out), 2, outputs);

  const auto multiplies_of = [&](const Region& region) {
    return static_cast<double>(region[0].size() * std::max(region[1].size(), kLeastRows) *
                               outputs.size() * x.shape[2]);
  };
  const auto choose = [&](const Region& region) -> std::optional<int> {
    if (routes) return {};
    if (region[1].size() > job_rows(true) && multiplies_of(region) > Gpu::get().most_multiplies)
      return 1;
    return axis_to_cut(region, {crop(x, region, 2), crop(out, region, 2)}, 2);
  };
  for_each_part(region_of(out), choose, [&](const Region& region) {
    const auto table =
        routes ? first_vectors : first_vectors.subspan(region[0].begin, region[0].size());
    const int64_t rows = region[1].size();
    const int64_t jobs =
        routes ? routes->jobs : region[0].size() * ceil_div(rows, job_rows(call.tiled));
    Launch launch =
        call.tiled ? Launch("weights gemm tiled_gemm")
                   : Launch(in_bytes ? "weights gemm gemv byte_dot" : "weights gemm gemv float_dot",
                            64, 16);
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
    Queue::get().pace(multiplies_of(region));
  });
}

}  // namespace

void multiply(const GemmCall& call) {
  const int64_t count = std::ssize(call.members);
  std::vector<uint32_t> first_vectors;
  Array digits;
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
      multiply_bands(call, band, run, first_vectors, digits);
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
