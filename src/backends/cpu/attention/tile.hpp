// Finding a tile of keys in a KV cache.
#pragma once

#include <algorithm>
#include <array>

#include "backends/cpu/simd/dot.hpp"
#include "core/problem.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

inline constexpr int64_t kMaxTileKeys = 256;
/// Keys are scored and exponentiated in multiples of this.
inline constexpr int64_t kKeyStep = 2 * kLanes;

/// The tile's keys, values or rotary keys for one head. Places with no key point at zeros, so that
/// nothing beyond a request's length is ever read.
struct TileRows {
  DType dtype = DType::kFloat32;
  int64_t size = 0;
  std::array<const std::byte*, kMaxTileKeys> rows;
};

/// Keys that lie side by side in one page.
struct Run {
  int64_t page;
  int64_t slot;
  int64_t keys;
};

class Tile {
 public:
  /// `origin` is a multiple of the tile size; `keys` are the positions that some row sees.
  void place(const Plan& plan, const Request& request, int64_t origin, Range keys) {
    origin_ = origin;
    keys_ = keys;
    end_ = keys.end;
    run_count_ = 0;
    if (keys.empty()) return;
    const int64_t first = request.first_slot + keys.begin - request.keys.begin;
    const int64_t* page = plan.pages.data() + request.first_page + first / plan.page_size;
    int64_t slot = first % plan.page_size;
    for (int64_t left = keys.size(); left > 0; slot = 0) {
      const int64_t count = std::min(left, plan.page_size - slot);
      runs_[run_count_++] = {*page++, slot, count};
      left -= count;
    }
  }

  /// Takes those of some places of a list whose keys are `seen`, and closes the gaps between them.
  void gather(const Plan& plan, const Request& request, int64_t origin, Range places, Row list,
              Range seen) {
    place(plan, request, origin, {places.begin, places.begin});
    end_ = places.end;
    listed_ = true;
    int64_t follower = -1;  // the position that would lengthen the latest run
    for (int64_t entry = places.begin; entry < places.end; ++entry) {
      const int64_t position = load_whole<int32_t>(list.from(entry).data);
      if (!seen.contains(position)) continue;
      positions_[keys_.end++ - origin] = position;
      if (position != follower) {
        const int64_t index = request.first_slot + position - request.keys.begin;
        runs_[run_count_++] = {plan.pages[request.first_page + index / plan.page_size],
                               index % plan.page_size, 0};
      }
      Run& run = runs_[run_count_ - 1];
      follower = run.slot + ++run.keys < plan.page_size ? position + 1 : -1;
    }
  }

  int64_t origin() const { return origin_; }
  int64_t end() const { return end_; }  // where the next tile may begin
  bool listed() const { return listed_; }
  int64_t position(int64_t place) const { return listed_ ? positions_[place] : origin_ + place; }
  Range keys() const { return keys_; }
  /// The places within the tile that cover its keys.
  Range span() const { return keys_.shift(-origin_).widen_to(kKeyStep); }
  std::span<const Run> runs() const { return {runs_.data(), run_count_}; }

  void locate(const Rows& cache, int64_t head, TileRows& found) const {
    alignas(64) static constexpr std::array<std::byte, 4 * kMaxHeadSize> kZeros{};
    found.dtype = cache.dtype;
    found.size = cache.size;
    const int64_t stride = cache.token_stride;
    const Range places = span();
    int64_t place = places.begin;
    for (; place < keys_.begin - origin_; ++place) found.rows[place] = kZeros.data();
    for (const Run run : runs()) {
      const std::byte* first = cache.address(run.page, head, run.slot);
      for (int64_t key = 0; key < run.keys; ++key) found.rows[place++] = first + key * stride;
    }
    for (; place < places.end; ++place) found.rows[place] = kZeros.data();
  }

 private:
  int64_t origin_ = 0;
  int64_t end_ = 0;
  Range keys_;
  bool listed_ = false;
  std::array<int64_t, kMaxTileKeys> positions_;  // if listed
  size_t run_count_ = 0;
  std::array<Run, kMaxTileKeys> runs_;
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
