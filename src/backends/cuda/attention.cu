// The online-softmax loop: a block takes an item, and leaves the states of its rows. A lane holds
// two rows, with two neighbouring keys or features in each block of eight.
#include <algorithm>

#include "backends/cuda/slices.cuh"

namespace foveal::cuda {
namespace {

/// kStrips is the most slices that a value may have.
template <class Element, Split kSplit, int kStrips>
class Loop {
  static constexpr int kRows = kSplit == Split::kRows ? 16 * kWarps : 16;
  static constexpr int kKeyBlocks = kTile / 8 / (kSplit == Split::kKeys ? kWarps : 1);
  static constexpr int kValueBlocks = kTile / 8 / (kSplit == Split::kValues ? kWarps : 1);
  using Stream = SliceStream<Element>;
  using TileWeights = Weights<Element, kKeyBlocks>;
  using Scores = float[kKeyBlocks][4];

 public:
  __host__ __device__ static int query_stride(const AttentionArguments& given) {
    return kTile * (slices_of(given.k.size) + slices_of(given.k_rope.size)) + kPadding<Element>;
  }
  static constexpr int bytes_beside_ring(int query_stride) {
    return TileWeights::kSharedBytes + kRows * query_stride * int{sizeof(Element)};
  }
  /// As many as leave room for two blocks in the 100 KB of the smallest SM.
  static constexpr int stages(int query_stride) {
    const int room = (49 << 10) - bytes_beside_ring(query_stride);
    return std::clamp(room / Stream::kStageBytes, 2, Stream::kMostStages);
  }
  static constexpr int shared_bytes(int query_stride) {
    return stages(query_stride) * Stream::kStageBytes + bytes_beside_ring(query_stride);
  }
  /// With keys as wide as its widest values.
  static constexpr int kUsualSharedBytes = shared_bytes(kTile * kStrips + kPadding<Element>);

  FOVEAL_DEVICE Loop(const AttentionArguments& given, const gpu::Item& item)
      : given_(given), item_(item) {}

  FOVEAL_DEVICE void run() {
    std::byte* for_weights = shared_memory() + given_.stages * Stream::kStageBytes;
    auto* queries = reinterpret_cast<Element*>(for_weights + TileWeights::kSharedBytes);
    const int stride = query_stride(given_);
    load_queries(given_, item_, kRows, queries, stride);
    Stream stream(given_, item_, reinterpret_cast<Element*>(shared_memory()));

    for (uint32_t tile = next_tile(given_, item_, item_.begin / kTile); tile * kTile < item_.end;
         tile = next_tile(given_, item_, tile + 1)) {
      Scores scores = {};
#pragma unroll 1
      for (int column = 0; column + kTile < stride; column += kTile) {
        add_scores(queries + share(Split::kRows) * stride + column, stride,
                   stream.next() + share(Split::kKeys) * kSliceStride<Element>, scores);
      }
      transform(tile, scores);
      softmax(scores);
      const TileWeights weights(scores, for_weights);
#pragma unroll 1
      for (int strip = 0; strip * kTile < given_.v.size; ++strip) {
        const Element* slice = stream.next() + share(Split::kKeys) * kSliceStride<Element>;
        const auto value_at = [&](int key, int feature) {
          return slice + slice_place<Element>(key, share(Split::kValues) + feature);
        };
#pragma unroll
        for (int own = 0; own < kStrips; ++own) {  // so that the sums stay in registers
          if (own == strip) weights.add_values(value_at, sums_[own]);
        }
      }
    }
    wait_for_copies<0>();  // of the queries, if no tile was seen
    leave_states();
  }

 private:
  /// Where this warp's 16 rows, keys or features begin, if those are what the warps divide.
  FOVEAL_DEVICE static int share(Split split) {
    return split == kSplit ? thread_index() / 32 * 16 : 0;
  }
  FOVEAL_DEVICE static int own_place(int half) {
    return share(Split::kRows) + 8 * half + thread_index() % 32 / 4;
  }
  FOVEAL_DEVICE static int own_column(int index) {
    return index / 2 * 8 + thread_index() % 4 * 2 + index % 2;
  }

  /// Calls visit(score, key) for those of one of the lane's rows.
  template <class Visit>
  FOVEAL_DEVICE static void for_row(Scores& scores, int half, uint32_t tile, const Visit& visit) {
#pragma unroll
    for (int index = 0; index < 2 * kKeyBlocks; ++index) {
      visit(scores[index / 2][2 * half + index % 2],
            tile * kTile + share(Split::kKeys) + own_column(index));
    }
  }

  FOVEAL_DEVICE void transform(uint32_t tile, Scores& scores) const {
    const bool whole = tile * kTile >= item_.shared_begin && (tile + 1) * kTile <= item_.shared_end;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      for_row(scores, half, tile, [&](float& score, uint32_t) { score *= given_.scale; });
      if (given_.cap != 0) {
        const float inverse = 1 / given_.cap;
        for_row(scores, half, tile,
                [&](float& score, uint32_t) { score = given_.cap * tanhf(score * inverse); });
      }
      if (given_.lists.data != nullptr) {
        bias_listed(tile, half, scores);
        continue;
      }
      if (whole && given_.slopes.data == nullptr && given_.mask.data == nullptr) continue;

      const QueryRow row(given_, item_, own_place(half));
      const gpu::Query& query = given_.queries[item_.first_token + row.token];
      if (given_.slopes.data != nullptr) {
        const float slope = slope_of(row);
        for_row(scores, half, tile,
                [&](float& score, uint32_t key) { score -= slope * distance(query, key); });
      }
      const uint8_t state = given_.mask.data ? row.mask_tile(given_, item_, tile) : kTileZero;
      const uint32_t begin = query.begin > item_.begin ? query.begin : item_.begin;
      const uint32_t end = state == kTileRemoved   ? 0
                           : query.end < item_.end ? query.end
                                                   : item_.end;
      if (state == kTileMixed) {
        std::byte* mask = mask_of(row);
        for_row(scores, half, tile, [&](float& score, uint32_t key) {
          if (key < end) score = masked(score, mask, key);
        });
      }
      for_row(scores, half, tile, [&](float& score, uint32_t key) {
        if (key < begin || key >= end) score = -INFINITY;
      });
    }
  }

  FOVEAL_DEVICE void bias_listed(uint32_t tile, int half, Scores& scores) const {
    const QueryRow row(given_, item_, own_place(half));
    const float slope = given_.slopes.data != nullptr ? slope_of(row) : 0;
    for_row(scores, half, tile, [&](float& score, uint32_t place) {
      const int32_t key = listed_key(given_, item_, place);
      if (slope != 0) score -= slope * distance(given_.queries[item_.first_token + row.token], key);
      if (key >= 0 && given_.mask.data != nullptr) score = masked(score, mask_of(row), key);
      if (key < 0) score = -INFINITY;
    });
  }

  FOVEAL_DEVICE float slope_of(const QueryRow& row) const {
    return read(given_.slopes.dtype, row_of(given_.slopes, 0, row.head, 0));
  }
  FOVEAL_DEVICE static float distance(const gpu::Query& query, uint32_t key) {
    return fabsf(static_cast<float>(static_cast<int32_t>(query.position - key))) + query.farther;
  }
  FOVEAL_DEVICE std::byte* mask_of(const QueryRow& row) const {
    return row_of(given_.mask, item_.batch, row.head, item_.first_query + row.token);
  }
  FOVEAL_DEVICE float masked(float score, std::byte* mask, uint32_t key) const {
    const float bias = mask_bias(given_.mask.dtype, mask + key * given_.mask.strides[3]);
    return bias == -INFINITY ? bias : score + bias;
  }

  /// Turns scores into weights, and scales what the rows had to their new top scores.
  FOVEAL_DEVICE void softmax(Scores& scores) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float highest = top_[half];
      for_row(scores, half, 0, [&](float score, uint32_t) { highest = fmaxf(highest, score); });
      highest = fmaxf(highest, shuffle_xor(highest, 1));
      highest = fmaxf(highest, shuffle_xor(highest, 2));
      const float kept = exponential(top_[half] - highest);
      top_[half] = highest;
      total_[half] *= kept;
      for_row(scores, half, 0, [&](float& score, uint32_t) {
        score = exponential(score - highest);
        total_[half] += score;
      });
#pragma unroll
      for (int block = 0; block < kStrips * kValueBlocks; ++block) {
        sums_[block / kValueBlocks][block % kValueBlocks][2 * half] *= kept;
        sums_[block / kValueBlocks][block % kValueBlocks][2 * half + 1] *= kept;
      }
    }
  }

  FOVEAL_DEVICE void leave_states() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float total = total_[half] + shuffle_xor(total_[half], 1);
      total += shuffle_xor(total, 2);
      if (own_place(half) >= static_cast<int>(item_.rows)) continue;
      float* state = state_of(given_, item_, own_place(half), share(Split::kKeys) / 16);
#pragma unroll
      for (int block = 0; block < kStrips * kValueBlocks; ++block) {
        const int feature = block / kValueBlocks * kTile + share(Split::kValues) +
                            own_column(2 * (block % kValueBlocks));
        const float* sums = &sums_[block / kValueBlocks][block % kValueBlocks][2 * half];
        if (feature < given_.v.size)
          *reinterpret_cast<float2*>(state + feature) = {sums[0], sums[1]};
      }
      if (thread_index() % 4 == 0 && share(Split::kValues) == 0) {
        *reinterpret_cast<float2*>(state + given_.state_size - 4) = {top_[half], total};
      }
    }
  }

  const AttentionArguments& given_;
  const gpu::Item& item_;
  float top_[2] = {-FLT_MAX, -FLT_MAX};  // finite, so that minus infinity less it is no NaN
  float total_[2] = {};                  // of this lane's keys
  float sums_[kStrips][kValueBlocks][4] = {};
};

/// The last argument is for tools/count_cuda.py, which finds it in the name.
template <class Kind, int kSharedBytes>
FOVEAL_KERNEL void attend(FOVEAL_ARGUMENTS AttentionArguments given) {
  const gpu::Item item = given.items[block_index()];
  if (item.rows > 0) Kind(given, item).run();
}

/// Runs the first of the kernels whose strips hold a value.
template <class Element, Split kSplit, int kStrips, int... kMore>
void run(const AttentionArguments& given, void* stream) {
  if constexpr (sizeof...(kMore) > 0) {
    if (given.v.size > kStrips * kTile) return run<Element, kSplit, kMore...>(given, stream);
  }
  using Kind = Loop<Element, kSplit, kStrips>;
  const int stride = Kind::query_stride(given);
  AttentionArguments own = given;
  own.stages = static_cast<int16_t>(Kind::stages(stride));
  launch(attend<Kind, Kind::kUsualSharedBytes>,
         {given.item_count, stream, Kind::shared_bytes(stride)}, own);
}

template <class Element>
void run(const AttentionArguments& given, void* stream) {
  if (given.split == Split::kKeys) return run<Element, Split::kKeys, 2, 4>(given, stream);
  if (given.split == Split::kValues) return run<Element, Split::kValues, 8, 16>(given, stream);
  if constexpr (sizeof(Element) == 2) run<Element, Split::kRows, 1, 2, 4>(given, stream);
}

}  // namespace

void run_attention(const AttentionArguments& arguments, void* stream) {
  if (is_plain_prefill(arguments)) return run_prefill(arguments, stream);
  if (arguments.element == DType::kFloat16) return run<__half>(arguments, stream);
  if (arguments.element == DType::kBfloat16) return run<__nv_bfloat16>(arguments, stream);
  run<float>(arguments, stream);
}

}  // namespace foveal::cuda
