// Bringing an item's rows and keys into shared memory. Keys and values come as a stream of slices
// of kTile keys by kTile features, through a ring, so one pipeline serves heads of any size.
#pragma once

#include "backends/cuda/attention_gemm.cuh"

namespace foveal::cuda {

__host__ __device__ constexpr int slices_of(int features) { return (features + kTile - 1) / kTile; }

/// A row of an item. Those past its last repeat that.
struct QueryRow {
  FOVEAL_DEVICE QueryRow(const AttentionArguments& given, const gpu::Item& item, uint32_t place) {
    const uint32_t row = item.first_row + (place < item.rows ? place : item.rows - 1);
    token = row / given.group_size;
    head = item.kv_head * given.group_size + row % given.group_size;
  }

  FOVEAL_DEVICE uint8_t mask_tile(const AttentionArguments& given, const gpu::Item& item,
                                  uint32_t tile) const {
    const int64_t query = given.microbatch_query + item.first_query + token;
    return as<uint8_t>(
        row_of(given.tiles, item.batch, head, query / 16 - given.microbatch_query / 16) +
        tile * given.tiles.strides[3]);
  }

  uint32_t token;  // from the request's first
  uint32_t head;
};

/// What a place of an item holds: its key or, for one that is skipped, -1.
FOVEAL_DEVICE int32_t listed_key(const AttentionArguments& given, const gpu::Item& item,
                                 uint32_t place) {
  if (place < item.begin || place >= item.end) return -1;
  const int64_t query = item.first_query + item.first_row / given.group_size;
  const uint32_t key = as<uint32_t>(row_of(given.lists, item.batch, item.kv_head, query) +
                                    place * given.lists.strides[3]);
  return key >= item.shared_begin && key < item.shared_end ? static_cast<int32_t>(key) : -1;
}

/// The first tile from `tile` on that some row sees. Every warp finds the same.
FOVEAL_DEVICE uint32_t next_tile(const AttentionArguments& given, const gpu::Item& item,
                                 uint32_t tile) {
  for (; given.tiles.data != nullptr && tile * kTile < item.end; ++tile) {
    bool seen = false;
    for (uint32_t place = thread_index() % 32; place < item.rows; place += 32) {
      seen |= QueryRow(given, item, place).mask_tile(given, item, tile) != kTileRemoved;
    }
    if (any_in_warp(seen)) break;
  }
  return tile;
}

/// Converts one feature, which is zero past the end of its row, and rotates it if it is `rotary`.
FOVEAL_DEVICE float load_feature(const AttentionArguments& given, const View& view, std::byte* row,
                                 int feature, bool rotary, int64_t position) {
  if (feature >= view.size) return 0;
  const float own = read(view, row, feature);
  if (!rotary) return own;
  const Pairing paired(feature, view.size, given.interleaved);
  const double turns = static_cast<double>(position) * given.turns[paired.pair];
  float sine = 0;
  float cosine = 0;
  sine_and_cosine(static_cast<float>(turns - rint(turns)), sine, cosine);
  return own * cosine + paired.sign * read(view, row, paired.partner) * sine;
}

/// Only float32 holds a rotated number within the contract's bounds.
template <class Element>
FOVEAL_DEVICE bool rotates(const AttentionArguments& given) {
  return std::is_same_v<Element, float> && given.turns != nullptr;
}

template <class Element>
constexpr DType kTypeOf = std::is_same_v<Element, float>    ? DType::kFloat32
                          : std::is_same_v<Element, __half> ? DType::kFloat16
                                                            : DType::kBfloat16;

template <class Element>
FOVEAL_DEVICE bool copies_as_it_is(const View& view, bool rotary) {
  return view.aligned && view.dtype == kTypeOf<Element> && !rotary;
}

/// A thread's eight features from `first` on.
template <class Element>
FOVEAL_DEVICE void copy_eight(const View& view, std::byte* row, int first, Element* to) {
#pragma unroll
  for (int done = 0; done < 8; done += kPadding<Element>) {
    const bool present = first + done < view.size;
    copy_async(to + done, row + (present ? (first + done) * sizeof(Element) : 0), present);
  }
}

/// The slices of the plain features, and then those of the rotary ones. They join the first commit.
template <class Element>
FOVEAL_DEVICE void load_queries(const AttentionArguments& given, const gpu::Item& item, int rows,
                                Element* queries, int stride) {
  const int plain = kTile * slices_of(given.k.size);
  const int eights = (stride - kPadding<Element>) / 8;
  for (int index = thread_index(); index < rows * eights; index += kThreads) {
    const QueryRow row(given, item, index / eights);
    const int column = index % eights * 8;
    const View& view = column < plain ? given.q : given.q_rope;
    const int first = column < plain ? column : column - plain;
    const bool rotary = column >= plain && rotates<Element>(given);
    std::byte* source = row_of(view, item.batch, row.head, item.first_query + row.token);
    Element* to = queries + index / eights * stride + column;
    if (copies_as_it_is<Element>(view, rotary)) {
      copy_eight(view, source, first, to);
      continue;
    }
    const int64_t position = rotary ? given.rotary_positions[item.first_token + row.token] : 0;
#pragma unroll 1
    for (int feature = 0; feature < 8; ++feature) {
      to[feature] = Element(load_feature(given, view, source, first + feature, rotary, position));
    }
  }
}

/// Where a row of an item leaves its sums, which its top score and its total weight follow.
FOVEAL_DEVICE float* state_of(const AttentionArguments& given, const gpu::Item& item, int place,
                              int own_state) {
  const QueryRow row(given, item, place);
  const int64_t index =
      given.queries[item.first_token + row.token].first_state + item.first_state + own_state;
  return given.states + (index * given.query_heads + row.head) * given.state_size;
}

template <class Element>
class SliceStream {
 public:
  static constexpr int kMostStages = 4;
  static constexpr int kSliceElements = kTile * kSliceStride<Element>;
  static constexpr int kStageBytes = kSliceElements * sizeof(Element);

  FOVEAL_DEVICE SliceStream(const AttentionArguments& given, const gpu::Item& item, Element* ring)
      : given_(given), item_(item), ring_(ring) {
    enter(item.begin / kTile);
#pragma unroll 1
    for (int stage = 0; stage < given.stages - 1; ++stage) fetch(stage);
  }

  /// The next slice, which lasts until the next call. All threads call together.
  FOVEAL_DEVICE const Element* next() {
    if (given_.stages == 2) wait_for_copies<0>();
    if (given_.stages == 3) wait_for_copies<1>();
    wait_for_copies<kMostStages - 2>();
    if (const uint32_t kind = narrow_ >> 2 * stage_ & 3) widen(kind);
    sync_block();  // this slice is whole, and no warp still reads the one before
    const int stage = stage_;
    stage_ = stage + 1 == given_.stages ? 0 : stage + 1;
    fetch((stage == 0 ? given_.stages : stage) - 1);
    return ring_ + stage * kSliceElements;
  }

 private:
  static constexpr int kOwnKeys = kTile * 8 / kThreads;
  static constexpr uint32_t kE4M3 = 1;
  static constexpr uint32_t kE5M2 = 2;
  static constexpr uint32_t kInt8 = 3;

  FOVEAL_DEVICE Element* own_eight(int stage, int own) const {
    const int place = thread_index() / 8 + own * kThreads / 8;
    return ring_ + stage * kSliceElements + slice_place<Element>(place, thread_index() % 8 * 8);
  }

  /// Bytes arrive as they are, with any scale after them. The thread that asked widens them in
  /// place.
  FOVEAL_DEVICE void widen(uint32_t kind) const {
#pragma unroll 1
    for (int own = 0; own < kOwnKeys; ++own) {
      Element* eight = own_eight(stage_, own);
      const uint64_t bytes = *reinterpret_cast<const uint64_t*>(eight);
      const float scale = reinterpret_cast<const float*>(eight)[2];
      float values[8];
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        const auto byte = static_cast<uint32_t>(bytes >> 8 * index);
        values[index] = kind == kInt8 ? static_cast<float>(static_cast<int8_t>(byte)) * scale
                                      : from_float8(byte, kind == kE4M3);
      }
      store_eight(values, eight);
    }
  }

  /// A key that is not the item's stands in for one that is, so no load needs a check and none
  /// reads past a request's length.
  FOVEAL_DEVICE uint32_t key_at(int place) const {
    const uint32_t key = tile_ * kTile + place;
    if (given_.lists.data != nullptr) {
      const int32_t listed = listed_key(given_, item_, key);
      return listed < 0 ? item_.shared_begin : listed;
    }
    return key < item_.begin ? item_.begin : key < item_.end ? key : item_.end - 1;
  }

  FOVEAL_DEVICE void locate(uint32_t key, uint32_t& page, uint32_t& slot) const {
    const uint32_t place = key + item_.slot_shift;
    page = given_.pages[item_.first_page + place / given_.page_size];
    slot = place % given_.page_size;
  }

  FOVEAL_DEVICE void enter(uint32_t tile) {
    tile_ = next_tile(given_, item_, tile);
    slice_ = 0;
    if (tile_ * kTile >= item_.end) return;
#pragma unroll
    for (int own = 0; own < kOwnKeys; ++own) {
      locate(key_at(thread_index() / 8 + own * kThreads / 8), pages_[own], slots_[own]);
    }
  }

  FOVEAL_DEVICE void fetch(int stage) {
    if (tile_ * kTile < item_.end) {
      const int plain = slices_of(given_.k.size);
      const int keys = plain + slices_of(given_.k_rope.size);
      const View& view = slice_ < plain ? given_.k : slice_ < keys ? given_.k_rope : given_.v;
      const int first = kTile * (slice_ - (slice_ < plain ? 0 : slice_ < keys ? plain : keys));
      load(view, first, slice_ >= plain && slice_ < keys && rotates<Element>(given_), stage);
      if (++slice_ == keys + slices_of(given_.v.size)) enter(tile_ + 1);
    }
    commit_copies();
  }

  FOVEAL_DEVICE void load(const View& view, int first, bool rotary, int stage) {
    const uint32_t kind = !view.aligned || rotary            ? 0
                          : view.dtype == DType::kFloat8E4M3 ? kE4M3
                          : view.dtype == DType::kFloat8E5M2 ? kE5M2
                          : view.dtype == DType::kInt8       ? kInt8
                                                             : 0;
    narrow_ = (narrow_ & ~(3U << 2 * stage)) | kind << 2 * stage;
    if (kind != 0 || copies_as_it_is<Element>(view, rotary)) {
      const int feature = first + thread_index() % 8 * 8;
      const bool present = feature < view.size;
#pragma unroll
      for (int own = 0; own < kOwnKeys; ++own) {
        std::byte* row = row_of(view, pages_[own], item_.kv_head, slots_[own]);
        if (kind != 0) {
          auto* words = reinterpret_cast<uint32_t*>(own_eight(stage, own));
          copy_few_async<8>(words, row + (present ? feature : 0), present);
          if (kind == kInt8)
            copy_few_async<4>(words + 2, scale_of(view, row, present ? feature : 0), present);
        } else {
          copy_eight(view, row, feature, own_eight(stage, own));
        }
      }
      return;
    }
    Element* slice = ring_ + stage * kSliceElements;
#pragma unroll 1
    for (int place = thread_index() / kTile; place < kTile; place += kThreads / kTile) {
      const int column = thread_index() % kTile;
      uint32_t page = 0;
      uint32_t slot = 0;
      locate(key_at(place), page, slot);
      slice[slice_place<Element>(place, column)] =
          Element(load_feature(given_, view, row_of(view, page, item_.kv_head, slot),
                               first + column, rotary, key_at(place)));
    }
  }

  const AttentionArguments& given_;
  const gpu::Item& item_;
  Element* ring_;
  int stage_ = 0;  // of the next slice to give
  uint32_t tile_;  // of the next to fetch
  int slice_;
  uint32_t narrow_ = 0;  // two bits for each stage: the kind of bytes that it gets, if any
  uint32_t pages_[kOwnKeys], slots_[kOwnKeys];
};

}  // namespace foveal::cuda
