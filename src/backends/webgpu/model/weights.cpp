#include "backends/webgpu/model/weights.hpp"

#include <bit>

namespace foveal::webgpu {
namespace {

using gpu::kVectorBytes;
using gpu::WeightLayout;

int64_t largest_buffer() { return std::min<int64_t>(Gpu::get().binding_bytes, 256 << 20); }

}  // namespace

std::unique_ptr<Weights> WeightPacker::pack(std::span<const Projection> parts, Gate gate) {
  auto weights = std::make_unique<DeviceWeights>(gpu::summarize(parts, gate));
  weights->gate = gate;
  int64_t earlier_outputs = 0;
  for (size_t index = 0; index < parts.size(); ++index) {
    const Projection& part = parts[index];
    const auto layout_of = [&](int64_t outputs) {
      return WeightLayout(part.format, part.matrix.columns, outputs);
    };
    const int64_t room = largest_buffer() - 4 * round_up(traits_of(part.format).grid.size, 4);
    const int64_t most = 4 * std::max<int64_t>(room / kVectorBytes / layout_of(4).vectors(), 1);
    for (int64_t first = 0; first < part.matrix.rows; first += most) {
      Band band{layout_of(std::min(most, part.matrix.rows - first)), index,
                earlier_outputs + first};
      place(band);
      const std::vector<uint32_t> words = lay_out(part, first, band.layout);
      Queue::run([&] {
        Queue::get().write(std::as_bytes(std::span(words)), buffer_of(band.buffer),
                           kVectorBytes * band.first_vector);
      });
      weights->bands.push_back(std::move(band));
    }
    if (gate.kind == Gate::kNone) earlier_outputs += part.matrix.rows;
  }
  return weights;
}

void WeightPacker::place(Band& band) {
  const Grid& grid = traits_of(band.layout.format).grid;
  const int64_t grid_vectors = ceil_div(grid.size, 4);
  const int64_t vectors = band.layout.vectors() + grid_vectors;
  const int64_t bytes = kVectorBytes * vectors;
  total_bytes_ += bytes;
  if (4 * (used_ + vectors) > buffer_.shape[0]) {
    // Buffers grow with the model, which bounds the room left over at their ends.
    const int64_t usual = std::min(std::max<int64_t>(total_bytes_ / 8, 1 << 20), largest_buffer());
    buffer_ = Gpu::get().allocate(DType::kInt32,
                                  std::array{std::max(round_down(usual, bytes), bytes) / 4});
    used_ = 0;
    grid_vectors_.clear();
  }
  band.buffer = buffer_;
  band.first_vector = std::exchange(used_, used_ + band.layout.vectors());
  const auto [place, is_new] = grid_vectors_.try_emplace(grid.points, used_);
  band.grid_vector = place->second;
  if (!is_new || grid.size == 0) return;
  used_ += grid_vectors;
  Queue::run([&] {
    Queue::get().write(std::as_bytes(std::span(grid.points, grid.size)), buffer_of(buffer_),
                       kVectorBytes * band.grid_vector);
  });
}

void bind_weights(Launch& launch, const Band& band) {
  const WeightLayout& layout = band.layout;
  const FormatTraits& traits = traits_of(layout.format);
  const std::array levels = gpu::levels_of(layout.format);
  const bool plain = is_plain(layout.format);
  launch.flag("PLAIN", plain)
      .constant("DTYPE", plain ? static_cast<int>(dtype_of(layout.format)) : 0)
      .constant("BITS", layout.bits)
      .constant("LOW_BITS", static_cast<int64_t>(std::bit_floor<uint64_t>(layout.bits)))
      .constant("ZERO", traits.zero)
      .constant("HEADER_WORDS", layout.header_words)
      .constant("BLOCK_PIECES", layout.block / 16)
      .constant("GROUPS", plain ? 1 : traits.block / traits.group)
      .flag("OFFSETS", traits.offsets)
      .flag("TABLED", !traits.table.empty())
      .flag("POWER_SCALE", traits.scale == FormatTraits::kPowerOfTwo)
      .flag("FLOAT8_SCALES", traits.scale == FormatTraits::kFloat8OfEachGroup)
      .constant("POINT_WEIGHTS", traits.grid.weights)
      .constant("HIGH_BITS", has_grid(layout.format) ? traits.grid.index_bits() - 8 : 0)
      .constant("SIGNS", traits.grid.signs)
      .flag("SHARED_MULTIPLES", layout.format == Format::kQ2_K)
      .given("levels", Launch::Four{levels[0], levels[1], levels[2], levels[3]})
      .given("grid", 4 * band.grid_vector)
      .given_float("grid_step", traits.grid.step)
      .given("strips", layout.strips)
      .given("units", layout.units)
      .given("blocks", layout.blocks)
      .given("biases", layout.biases())
      .given("headers", layout.headers())
      .reads("vectors", band.buffer)
      .reads("words", band.buffer, Launch::Access::kElements);
}

}  // namespace foveal::webgpu
