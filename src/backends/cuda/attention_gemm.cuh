// A warp's two GEMMs over one slice, with sums laid out as multiply_add() has them. 16-bit
// elements go through the tensor cores. Float32 goes through plain arithmetic, to keep its bound.
#pragma once

#include "backends/cuda/elements.cuh"

namespace foveal::cuda {

/// Elements from one row of shared memory to the next. The padding spreads a column over the banks.
template <class Element>
constexpr int kPadding = 16 / sizeof(Element);
template <class Element>
constexpr int kSliceStride = kTile + (sizeof(Element) == 4 ? kPadding<Element> : 0);

/// In a slice of kTile features. 16-bit rows are swizzled in place of padding, in pieces of eight.
template <class Element>
FOVEAL_DEVICE int slice_place(int row, int feature) {
  return row * kSliceStride<Element> + (sizeof(Element) == 4 ? feature : feature ^ row % 8 * 8);
}

/// scores [16, 8 kBlocks] += queries [16, kTile] keys [8 kBlocks, kTile]^T
template <class Element, int kBlocks>
FOVEAL_DEVICE void add_scores(const Element* queries, int query_stride, const Element* keys,
                              float (&scores)[kBlocks][4]) {
  constexpr int kStride = kSliceStride<Element>;
  const int lane = thread_index() % 32;
  if constexpr (std::is_same_v<Element, float>) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      float sums[4] = {};
      const float* query = queries + lane / 4 * query_stride;
      const float* key = keys + (8 * block + lane % 4 * 2) * kStride;
#pragma unroll 4
      for (int feature = 0; feature < kTile; ++feature) {
#pragma unroll
        for (int own = 0; own < 4; ++own) {
          sums[own] +=
              query[own / 2 * 8 * query_stride + feature] * key[own % 2 * kStride + feature];
        }
      }
#pragma unroll
      for (int own = 0; own < 4; ++own) scores[block][own] += sums[own];
    }
  } else {
#pragma unroll
    for (int feature = 0; feature < kTile; feature += 16) {
      uint32_t left[4];
      load_matrices<false>(left, queries + lane % 16 * query_stride + feature + lane / 16 * 8);
#pragma unroll
      for (int block = 0; block < kBlocks; block += 2) {
        uint32_t right[4];
        const int own = slice_place<Element>(lane / 16 * 8 + lane % 8, feature + lane / 8 % 2 * 8);
        load_matrices<false>(right, keys + 8 * block * kStride + own);
        multiply_add<Element>(scores[block], left, right[0], right[1]);
        multiply_add<Element>(scores[block + 1], left, right[2], right[3]);
      }
    }
  }
}

/// The weights [16, 8 kKeyBlocks] of a tile, rounded and kept in registers.
template <class Element, int kKeyBlocks>
class Weights {
 public:
  static constexpr int kSharedBytes = 0;

  FOVEAL_DEVICE Weights(const float (&weights)[kKeyBlocks][4], std::byte* /*shared*/) {
#pragma unroll
    for (int pair = 0; pair < 2 * kKeyBlocks; ++pair) {
      const float* two = &weights[pair / 2][pair % 2 * 2];
      words_[pair / 4][pair % 4] = pack<Element>(two[0], two[1]);
    }
  }

  /// sums [16, 8 kBlocks] += these times values [8 kKeyBlocks, 8 kBlocks], which lie at
  /// value_at(key, feature)
  template <class ValueAt, int kBlocks>
  FOVEAL_DEVICE void add_values(const ValueAt& value_at, float (&sums)[kBlocks][4]) const {
    const int lane = thread_index() % 32;
#pragma unroll
    for (int step = 0; step < kKeyBlocks / 2; ++step) {
#pragma unroll
      for (int block = 0; block < kBlocks; block += 2) {
        uint32_t right[4];
        const int key = 16 * step + lane % 16;
        load_matrices<true>(right, value_at(key, 8 * (block + lane / 16)));
        multiply_add<Element>(sums[block], words_[step], right[0], right[1]);
        multiply_add<Element>(sums[block + 1], words_[step], right[2], right[3]);
      }
    }
  }

 private:
  uint32_t words_[kKeyBlocks / 2][4];
};

/// Here each lane needs its rows' weights for every key, so they pass through shared memory.
template <int kKeyBlocks>
class Weights<float, kKeyBlocks> {
  static constexpr int kStride = 8 * kKeyBlocks + 1;

 public:
  static constexpr int kSharedBytes = kWarps * 16 * kStride * sizeof(float);

  FOVEAL_DEVICE Weights(const float (&weights)[kKeyBlocks][4], std::byte* shared)
      : row_(reinterpret_cast<float*>(shared) +
             (thread_index() / 32 * 16 + thread_index() % 32 / 4) * kStride) {
#pragma unroll
    for (int place = 0; place < 4 * kKeyBlocks; ++place) {
      const int key = place / 4 * 8 + thread_index() % 4 * 2 + place % 2;
      row_[place / 2 % 2 * 8 * kStride + key] = weights[place / 4][place % 4];
    }
    sync_warp();
  }

  template <class ValueAt, int kBlocks>
  FOVEAL_DEVICE void add_values(const ValueAt& value_at, float (&sums)[kBlocks][4]) const {
#pragma unroll 1
    for (int key = 0; key < 8 * kKeyBlocks; ++key) {
      const float* value = value_at(key, thread_index() % 4 * 2);
#pragma unroll
      for (int place = 0; place < 4 * kBlocks; ++place) {
        sums[place / 4][place % 4] +=
            row_[place / 2 % 2 * 8 * kStride + key] * value[place / 4 * 8 + place % 2];
      }
    }
  }

 private:
  float* row_;
};

}  // namespace foveal::cuda
