// How the attention loop reads NibblePages. A few rows multiply the codes as they are. For more,
// each page is first widened to bytes. Integer sums are exact, so both give the same bits.
#pragma once

#include <numeric>

#include "backends/cpu/attention/rows_ahead.hpp"
#include "backends/cpu/kv_cache/nibble_pages.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

class NibbleReader : public PageReader<BytePages> {
 public:
  NibbleReader(const Plan& plan, bool latent, Arena& arena)
      : PageReader(plan, latent, arena),
        narrow_({.heads = plan.heads, .latent = latent}),
        widened_(arena.take<std::byte>(BytePages({.heads = plan.heads}).bytes + kRoomForBlocks)) {}

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): the loop knows this type
  void load_queries(const AttentionRun& run, const Task& task, const Tile& first_tile) {
    PageReader::load_queries(run, task, first_tile);
    // A direct unit reads whole steps of the query.
    is_direct_ = task.rows.size() <= kMostDirectRows && !narrow_.latent &&
                 pages_.steps[0] % NibblePages::kUnitSteps == 0 && narrow_.parts == 1;
  }

  void look_ahead(const AttentionRun& run, const Task& task, const Tile& next, int64_t groups) {
    prefetcher_ = {};
    ahead_ = widened_;  // which is at hand
    if (next.keys().empty()) return;
    ahead_ = narrow_page(run, next, task.heads.begin);
    if (!is_direct_) fetch(ahead_, narrow_.bytes, steps_for(groups));
  }

  void load_tile(const AttentionRun& run, const Tile& tile, int64_t head) {
    page_ = narrow_page(run, tile, head);
    if (is_direct_) return;
    narrow_.widen(std::exchange(page_, widened_), widened_, prefetcher_);
    if (pages_.latent) pages_.transpose(page_, transposed_, prefetcher_);
  }

  void score(Range rows, Range span, Matrix<float> scores) {
    if (!is_direct_) return PageReader::score(rows, span, scores);
    with_constant<kMostDirectRows>(
        rows.size(), [&](auto count) { score_codes<count()>(queries_.from(rows.begin), scores); });
  }

  void accumulate(Matrix<Element> weights, int64_t rows, Range places, Matrix<float> states) {
    if (!is_direct_) return PageReader::accumulate(weights, rows, places, states);
    with_constant<kMostDirectRows>(rows, [&](auto count) { add_codes<count()>(weights, states); });
  }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)

 private:
  static constexpr int kMostDirectRows = 4;
  static constexpr int kDirectStrips = 2;
  static constexpr int kTogether = 4;  // steps whose sums fit 16 bits
  static constexpr int64_t kRoomForBlocks =
      kBlockSteps * kPageSize * 4;  // that a matrix unit reads

  std::byte* narrow_page(const AttentionRun& run, const Tile& tile, int64_t head) const {
    return narrow_.page(run.cache->cache, tile.runs()[0].page, head);
  }

  /// Each load of this page asks for as many bytes of the next, which so needs no pacing.
  template <int kCount>
  FOVEAL_INLINE static void fetch_vectors(const std::byte*& ahead) {
    FOVEAL_UNROLL
    for (int64_t offset = 0; offset < kCount * kSize<Words>; offset += kCacheLine) {
      fetch_ahead(ahead, offset);
    }
    ahead += kCount * kSize<Words>;
  }

  /// dots += left(row, step) . right(step), for kTogether steps from `first` on.
  template <bool kUnsignedLeft, class Dots, class Left, class Right>
  FOVEAL_INLINE static void add_steps(Dots& dots, int first, const Left& left, const Right& right) {
#ifdef FOVEAL_BYTE_PAIRS
    dots.template add_in_pairs<kTogether>(first, left, right);
#else
    unroll<kTogether>([&](auto step) FOVEAL_INLINED {
      const auto factor = [&](int row) { return left(row, first + step()); };
      if constexpr (kUnsignedLeft) {
        dots.add_unsigned(factor, right(first + step()));
      } else {
        dots.add(factor, right(first + step()));
      }
    });
#endif
  }

  template <int kCount>
  [[gnu::noinline]] void score_codes(Matrix<uint32_t> queries, Matrix<float> scores) {
    const Matrix<uint32_t> keys = narrow_.keys(page_, 0);
    const float* scales = narrow_.scales(page_, 0);
    const int64_t units = narrow_.units[0];
    const std::byte* ahead = ahead_;
    for (int64_t token = 0; token < kPageSize; token += kDirectStrips * kLanes) {
      ByteAccumulator<kCount, kDirectStrips> dots([](int) { return Int{}; });
      for (int64_t unit = 0; unit < units; ++unit) {
        const Matrix<uint32_t> own =
            queries.from(0, BytePages::kQueryHeader + unit * NibblePages::kUnitSteps);
        const uint32_t* words = keys[unit * NibblePages::kUnitWords] + token;
        fetch_vectors<NibblePages::kUnitWords * kDirectStrips>(ahead);
        unroll<NibblePages::kUnitSteps / kTogether>([&](auto half) FOVEAL_INLINED {
          add_steps<false>(
              dots, half() * kTogether,
              [&](int row, int step) { return splat_word(own[row] + step); },
              [&](int step) FOVEAL_INLINED {
                return generate<kDirectStrips>([&](int strip) FOVEAL_INLINED {
                  return NibblePages::key_codes<Words>(words + strip * kLanes, step);
                });
              });
        });
      }
      dots.for_each([&](auto row, auto strip, Int dot) FOVEAL_INLINED {
        const int64_t first = token + strip() * kLanes;
        const Int levels = 2 * dot - NibblePages::kKeyTop * BytePages::level_sum(queries[row()], 0);
        BytePages::put_scores(to_float(levels) * load(scales + first), queries[row()], 0,
                              scores[row()] + first);
      });
    }
    ahead_ = ahead;
  }

  /// Keys that a row does not see have weights of 0.
  template <int kCount>
  [[gnu::noinline]] void add_codes(Matrix<float> weights, Matrix<float> states) {
    alignas(Words) uint32_t cells[kCount][kPageSize / 4];
    float scales[kCount];
    int32_t offsets[kCount];
    for (int row = 0; row < kCount; ++row) {
      scales[row] = BytePages::round_weights(weights[row], narrow_.scales(page_, 1), cells[row]);
      const auto* levels = reinterpret_cast<const uint8_t*>(cells[row]);
      offsets[row] = NibblePages::kValueTop * std::accumulate(levels, levels + kPageSize, 0);
    }
    const std::byte* ahead = ahead_;
    const auto add = [&]<int kStrips>(int64_t feature, Constant<kStrips>) FOVEAL_INLINED {
      const Matrix<uint32_t> pairs = narrow_.panel(page_, feature);
      ByteAccumulator<kCount, kStrips> dots([](int) { return Int{}; });
      for (int first = 0; first < kPageSize / 4; first += kTogether) {
        fetch_vectors<kTogether / 2 * kStrips>(ahead);
        add_steps<true>(
            dots, 0, [&](int row, int step) { return splat_word(cells[row] + first + step); },
            [&](int step) FOVEAL_INLINED {
              return generate<kStrips>([&](int strip) FOVEAL_INLINED {
                return NibblePages::value_codes(pairs[first / 2 + step / 2] + strip * kLanes,
                                                step % 2);
              });
            });
      }
      dots.for_each([&](auto row, auto strip, Int dot) FOVEAL_INLINED {
        float* place = states[row()] + feature + strip() * kLanes;
        store(place, fma(to_float(2 * dot - offsets[row()]), splat(scales[row()]), load(place)));
      });
    };
    int64_t strip = 0;
    for (; strip + kDirectStrips <= pages_.value_strips; strip += kDirectStrips)
      add(strip * kLanes, Constant<kDirectStrips>{});
    if (strip < pages_.value_strips) add(strip * kLanes, Constant<1>{});
    fetch_vectors<2 * kPageSize / kLanes>(ahead);  // the scales
  }

  NibblePages narrow_;
  std::byte* widened_;
  const std::byte* ahead_ = nullptr;  // in the next page
  bool is_direct_ = false;
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
