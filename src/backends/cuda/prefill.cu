// Attention for many rows, with no mask but causality and a window, as in FlashAttention-2. A warp
// keeps 16 queries in registers. Values arrive during the first GEMM, and the next keys during the
// second. A lane holds two rows, as in attention.cu.
#include "backends/cuda/grids.cuh"
#include "backends/cuda/slices.cuh"

namespace foveal::cuda {
namespace {

template <class Element, int kSize>
class Prefill {
  static constexpr int kKeys = kSize > 128 ? kTile / 2 : kTile;  // as registers allow
  static constexpr int kStride = kSize + kPadding<Element>;
  static constexpr int kSteps = kSize / 16;
  static constexpr int kHeldSteps = kSize > 128 ? kSteps - 6 : kSteps;  // the rest are parked
  using Scores = float[kKeys / 8][4];

 public:
  static constexpr int kSharedBytes =
      2 * kKeys * kStride * sizeof(Element) + (kSteps - kHeldSteps) * kThreads * sizeof(uint4);

  FOVEAL_DEVICE Prefill(const AttentionArguments& given, const gpu::Item& item)
      : given_(given), item_(item) {}

  FOVEAL_DEVICE void run() {
    take_queries();
    uint32_t origin = item_.begin / kKeys * kKeys;
    if (origin < item_.end) fetch<true>(given_.k, origin, keys());
    const uint32_t inner_end =
        given_.has_regular_tiles ? smaller(item_.shared_end + kKeys, item_.end) : 0;
    while (origin < item_.end) {
      step<true>(origin);
      origin += kKeys;
      if (origin < item_.shared_begin) continue;
      locate(smaller(origin, item_.end - 1));
#pragma unroll 1
      for (; origin + 2 * kKeys <= inner_end; origin += kKeys) step<false>(origin);
    }
    leave_states();
  }

 private:
  FOVEAL_DEVICE static Element* keys() { return reinterpret_cast<Element*>(shared_memory()); }
  FOVEAL_DEVICE static Element* values() { return keys() + kKeys * kStride; }
  /// Fragments of the queries for which there are no registers.
  FOVEAL_DEVICE static uint4& parked(int step) {
    return reinterpret_cast<uint4*>(
        values() + kKeys * kStride)[(step - kHeldSteps) * kThreads + thread_index()];
  }
  FOVEAL_DEVICE static int own_place(int half) {
    return thread_index() / 32 * 16 + 8 * half + lane() / 4;
  }

  FOVEAL_DEVICE void take_queries() {
    load_queries(given_, item_, 16 * kWarps, keys(), kStride);
    commit_copies();
    wait_for_copies<0>();
    sync_block();
    const Element* own =
        keys() + (thread_index() / 32 * 16 + lane() % 16) * kStride + lane() / 16 * 8;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t words[4];
      load_matrices<false>(words, own + 16 * step);
      (step < kHeldSteps ? queries_[step % kHeldSteps] : parked(step)) = {words[0], words[1],
                                                                          words[2], words[3]};
    }
    sync_block();
  }

  FOVEAL_DEVICE void locate(uint32_t key) {
    const uint32_t place = key + item_.slot_shift;
    const int64_t* strides = given_.k.strides;
    entry_ = item_.first_page + place / given_.page_size;
    slot_ = place % given_.page_size;
    offset_ = given_.pages[entry_] * strides[0] + item_.kv_head * strides[1] +
              (slot_ + thread_index() / 8) * strides[2] + thread_index() % 8 * 16;
  }
  FOVEAL_DEVICE void locate_next_tile() {
    const int64_t* strides = given_.k.strides;
    slot_ += kKeys;
    offset_ += kKeys * strides[2];
    if (slot_ != given_.page_size) return;
    const uint32_t* pages = given_.pages + entry_++;
    offset_ += (int64_t{pages[1]} - pages[0]) * strides[0] - given_.page_size * strides[2];
    slot_ = 0;
  }

  /// At an edge, a key that is not the item's stands in for one that is. Irregular tiles all count
  /// as edges. Elsewhere, the tile is the one that was last located.
  template <bool kAtEdge>
  FOVEAL_DEVICE void fetch(const View& view, uint32_t origin, Element* tile) {
    constexpr int kTurn = kThreads / 8;
    const auto copy_row = [&](const std::byte* from, int key) {
#pragma unroll
      for (int feature = 0; feature < kSize; feature += 64) {
        copy_async(tile + key * kStride + thread_index() % 8 * 8 + feature, from + 2 * feature,
                   true);
      }
    };
    if constexpr (kAtEdge) {
#pragma unroll 1
      for (int key = thread_index() / 8; key < kKeys; key += kTurn) {
        const uint32_t place =
            item_.slot_shift +
            (origin + key < item_.begin ? item_.begin : smaller(origin + key, item_.end - 1));
        std::byte* row = row_of(view, given_.pages[item_.first_page + place / given_.page_size],
                                item_.kv_head, place % given_.page_size);
        if (view.aligned) {
          copy_row(row + thread_index() % 8 * 16, key);
          continue;
        }
#pragma unroll 1
        for (int feature = thread_index() % 8; feature < kSize; feature += 8) {
          tile[key * kStride + feature] = as<Element>(row + feature * view.strides[3]);
        }
      }
    } else {
      const std::byte* from = view.data + offset_;
#pragma unroll
      for (int key = 0; key < kKeys; key += kTurn, from += kTurn * given_.k.strides[2]) {
        copy_row(from, thread_index() / 8 + key);
      }
    }
    commit_copies();
  }

  /// Unless it is at an edge, every row sees all of this tile, and the item has all of the next.
  template <bool kAtEdge>
  FOVEAL_DEVICE void step(uint32_t origin) {
    wait_for_copies<0>();
    sync_block();  // the keys are whole, and no warp still reads the last values
    fetch<kAtEdge>(given_.v, origin, values());
    if constexpr (!kAtEdge) locate_next_tile();
    Scores scores = {};
    const Element* own = keys() + (lane() / 16 * 8 + lane() % 8) * kStride + lane() / 8 % 2 * 8;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 words = step < kHeldSteps ? queries_[step % kHeldSteps] : parked(step);
      const uint32_t left[4] = {words.x, words.y, words.z, words.w};
#pragma unroll
      for (int block = 0; block < kKeys / 8; block += 2) {
        uint32_t right[4];
        load_matrices<false>(right, own + 8 * block * kStride + 16 * step);
        multiply_add<Element>(scores[block], left, right[0], right[1]);
        multiply_add<Element>(scores[block + 1], left, right[2], right[3]);
      }
    }
    wait_for_copies<0>();
    sync_block();
    if (!kAtEdge || origin + kKeys < item_.end) fetch<kAtEdge>(given_.k, origin + kKeys, keys());
    if constexpr (kAtEdge) hide_unseen(origin, scores);
    softmax(scores);
    Weights<Element, kKeys / 8>(scores, nullptr)
        .add_values([](int key, int feature) { return values() + key * kStride + feature; }, sums_);
  }

  FOVEAL_DEVICE void hide_unseen(uint32_t origin, Scores& scores) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const gpu::Query& query =
          given_.queries[item_.first_token + QueryRow(given_, item_, own_place(half)).token];
      const uint32_t begin = query.begin > item_.begin ? query.begin : item_.begin;
      const uint32_t end = smaller(query.end, item_.end);
#pragma unroll
      for (int index = 0; index < kKeys / 4; ++index) {
        const uint32_t key = origin + index / 2 * 8 + lane() % 4 * 2 + index % 2;
        if (key < begin || key >= end) scores[index / 2][2 * half + index % 2] = -INFINITY;
      }
    }
  }

  /// One FMA scales a score and takes off the top, whose product is rounded. Past 2^24 that
  /// rounding would overflow a weight, so the rate becomes a power of two: scores there are whole
  /// steps apart.
  FOVEAL_DEVICE void softmax(Scores& scores) {
    const float usual = given_.scale * 1.44269504F;
    const float limit =
        from_bits(bits_of(0x1p24F) + bits_of(1) - bits_of(usual));  // about 2^24 / usual
    const float coarse = fminf(from_bits(bits_of(usual) & 0x7f800000), 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float highest = top_[half];
#pragma unroll
      for (int index = 0; index < kKeys / 4; ++index) {
        highest = fmaxf(highest, scores[index / 2][2 * half + index % 2]);
      }
      highest = fmaxf(highest, shuffle_xor(highest, 1));
      highest = fmaxf(highest, shuffle_xor(highest, 2));
      const float kept = power_of_two((top_[half] - highest) * usual);
      const float rate = fabsf(highest) < limit ? usual : coarse;
      const float shift = -highest * rate;
      top_[half] = highest;
      total_[half] *= kept;
#pragma unroll
      for (int index = 0; index < kKeys / 4; ++index) {
        float& score = scores[index / 2][2 * half + index % 2];
        score = power_of_two(fmaf(score, rate, shift));
        total_[half] += score;
      }
#pragma unroll
      for (int index = 0; index < kSize / 4; ++index)
        sums_[index / 2][2 * half + index % 2] *= kept;
    }
  }

  FOVEAL_DEVICE void leave_states() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float total = total_[half] + shuffle_xor(total_[half], 1);
      total += shuffle_xor(total, 2);
      if (own_place(half) >= static_cast<int>(item_.rows)) continue;
      auto* state = reinterpret_cast<float2*>(state_of(given_, item_, own_place(half), 0));
#pragma unroll
      for (int block = 0; block < kSize / 8; ++block) {
        state[4 * block + lane() % 4] = {sums_[block][2 * half], sums_[block][2 * half + 1]};
      }
      if (lane() % 4 == 0) state[kSize / 2] = {top_[half] * given_.scale, total};
    }
  }

  const AttentionArguments& given_;
  const gpu::Item& item_;
  // Of the key that was last located: in the table of pages, in its page, and the bytes to this
  // thread's part of it, or of its value.
  uint32_t entry_ = 0, slot_ = 0;
  int64_t offset_ = 0;
  uint4 queries_[kHeldSteps];
  float top_[2] = {-FLT_MAX, -FLT_MAX};  // before the scale
  float total_[2] = {};                  // of this lane's keys
  float sums_[kSize / 8][4] = {};
};

template <class Element, int kSize, int kSharedBytes = Prefill<Element, kSize>::kSharedBytes>
FOVEAL_KERNEL_FOR(2)
void prefill(FOVEAL_ARGUMENTS AttentionArguments given) {
  const gpu::Item item = given.items[block_index()];
  if (item.rows > 0) Prefill<Element, kSize>(given, item).run();
}

template <class Element, int kSize = 64>
void run(const AttentionArguments& given, void* stream) {
  if constexpr (kSize < 256) {
    if (given.k.size > kSize) return run<Element, 2 * kSize>(given, stream);
  }
  launch(prefill<Element, kSize>, {given.item_count, stream, Prefill<Element, kSize>::kSharedBytes},
         given);
}

}  // namespace

bool is_plain_prefill(const AttentionArguments& arguments) {
  const int size = arguments.k.size;
  const auto is_plain = [&](const View& view) {
    return view.dtype == arguments.element && view.size == size;
  };
  return arguments.split == Split::kRows && (size == 64 || size == 128 || size == 256) &&
         is_plain(arguments.k) && is_plain(arguments.v) && arguments.k_rope.size == 0 &&
         arguments.scale > 0x1p-20F && arguments.cap == 0 && !arguments.mask.data &&
         !arguments.slopes.data && !arguments.lists.data;
}

void run_prefill(const AttentionArguments& arguments, void* stream) {
  if (arguments.element == DType::kFloat16) return run<__half>(arguments, stream);
  run<__nv_bfloat16>(arguments, stream);
}

}  // namespace foveal::cuda
