#include "backends/backends.hpp"

#include <atomic>

#include "backends/webgpu/attention.hpp"
#include "backends/webgpu/copy.hpp"
#include "backends/webgpu/launch.hpp"
#include "backends/webgpu/states.hpp"

namespace foveal::webgpu {
namespace {

void classify(const Tensor& mask, const Tensor& tiles) {
  if (count_elements(tiles) == 0) return;
  const int last = mask.rank - 1;
  const auto mask_of = [&](Region region) {
    for (const auto& [axis, size] :
         {std::pair{last - 1, kMaskTileQueries}, {last, kMaskTileKeys}}) {
      region[axis] = {region[axis].begin * size,
                      std::min(region[axis].end * size, mask.shape[axis])};
    }
    return crop(mask, region);
  };
  const auto choose = [&](const Region& region) {
    const std::optional<int> extra = outer_axis(region, mask.rank - 4, true);
    return extra ? extra : axis_to_cut(region, {mask_of(region), crop(tiles, region)});
  };
  for_each_part(region_of(tiles), choose, [&](const Region& region) {
    const Tensor out = with_rank(last_four(crop(tiles, region)), 4);
    const Tensor part = with_rank(last_four(mask_of(region)), 4);
    Launch("classify", 64, 64)
        .given("shape", {out.shape[0], out.shape[1], out.shape[2], out.shape[3]})
        .given("queries", part.shape[2])
        .reads("mask", apart_from(part, out))
        .writes("tiles", out, Launch::Access::kElements)
        .run(count_elements(out));
  });
}

class Backend final : public DeviceBackend {
 public:
  std::string name() const override { return Gpu::get().name; }
  void* handle() const override { return Gpu::get().device; }

  /// An array that is let go lasts until its work is done, so a loop must not run far ahead.
  Array allocate(DType dtype, std::span<const int64_t> shape) override {
    constexpr int64_t kMostElementsAhead = int64_t{1} << 26;
    const int64_t elements = std::min(count_elements({nullptr, dtype, shape}), kMostElementsAhead);
    elements_ahead_ += elements;
    if (elements_ahead_ >= kMostElementsAhead) {
      elements_ahead_ = 0;
      synchronize();
    }
    return Gpu::get().allocate(dtype, shape);
  }

  void copy(const Tensor& from, const Tensor& to) override {
    Queue::run([&] {
      if (from.device == Device::kCpu) return upload(from, to);
      if (to.device == Device::kCpu) return download(from, to);
      convert(from, to);
    });
  }

  void synchronize() override {
    Queue::run([] { Queue::get().wait(); });
  }

  void attend(const Plan& plan, const Problem& problem, const Execution& /*execution*/) override {
    Queue::run([&] { webgpu::attend(plan, problem); });
  }

  void select_keys(const Plan& plan, const Selection& selection,
                   const Execution& /*execution*/) override {
    Queue::run([&] { webgpu::select_keys(plan, selection); });
  }

  void apply_delta_rule(const DeltaProblem& problem, const Execution& /*execution*/) override {
    Queue::run([&] { webgpu::apply_delta_rule(problem, false); });
  }

  void append(const Append& job, const Execution& /*execution*/) override {
    Queue::run([&] { webgpu::append(job); });
  }

  void classify_mask(const Tensor& mask, const Tensor& tiles,
                     const Execution& /*execution*/) override {
    Queue::run([&] { classify(mask, tiles); });
  }

  void merge_states(std::span<const AttentionState> states, const AttentionState& result,
                    const Execution& /*execution*/) override {
    Queue::run([&] { webgpu::merge_states(states, result); });
  }

  void softcap(const Tensor& x, float cap, const Tensor& out,
               const Execution& /*execution*/) override {
    Queue::run([&] { convert(x, out, 1, cap); });
  }

 private:
  std::atomic<int64_t> elements_ahead_ = 0;
};

}  // namespace

DeviceBackend& backend() {
  Gpu::get();
  static auto* const backend = new Backend;
  return *backend;
}

}  // namespace foveal::webgpu
