// The attention library's small ops, each a pass over rows in pieces that fit the stack.
#include <algorithm>
#include <cmath>

#include "backends/cpu/attention/kernels.hpp"
#include "backends/cpu/simd/mask.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {
namespace {

constexpr int64_t kPiece = 512;

void append(const Append& job, Range tokens) {
  const int64_t size = job.source.size;
  const bool verbatim = job.source.dtype == job.cache.dtype && job.factor == 1 &&
                        job.source.contiguous() && job.cache.contiguous();
  alignas(Float) float values[kMaxHeadSize];
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    const int64_t slot = job.slots[token];
    for (int64_t head = 0; head < job.heads; ++head) {
      const Row from = job.source.at(0, head, token);
      const Row to = job.cache.at(slot / job.page_size, head, slot % job.page_size);
      if (verbatim) {
        std::memcpy(to.data, from.data, size * size_of(to.dtype));
      } else {
        read_row(from, size, values);
        write_row(values, job.factor, size, to);
      }
    }
  }
}

/// Gathers what the rows of one mask tile hold.
class MaskSurvey {
 public:
  void add(Row row, int64_t count) {
    if (row.dtype == DType::kBool && row.contiguous() && count == kMaskTileKeys) {
      for (int64_t index = 0; index < kMaskTileKeys; index += sizeof(Flags)) {
        const Flags removed = load_whole<Flags>(row.data + index) == 0;
        kept_ |= bit_cast<Int>(~removed);
        changed_ |= bit_cast<Int>(removed);
      }
      return;
    }
    alignas(Float) float values[kMaskTileKeys];
    read_row(row, count, values);
    for (int64_t index = 0; index < count; index += kLanes) {
      const Int inside = lane_numbers() < static_cast<float>(count - index);
      const Float bias = mask_bias(load(values + index), row.dtype);
      kept_ |= inside & (bias != -kInfinity);
      changed_ |= inside & (bias != 0);
    }
  }

  MaskTile result() const {
    const auto any = [](Int lanes) {
      return any_greater(lanes != 0 ? splat(1) : Float{}, Float{});
    };
    return !any(kept_) ? MaskTile::kRemoved : any(changed_) ? MaskTile::kMixed : MaskTile::kZero;
  }

 private:
  using Flags = int8_t __attribute__((vector_size(sizeof(Float))));

  Int kept_{};     // some key stays
  Int changed_{};  // some score does not stay as it is
};

void classify_mask(const Tensor& mask, const Tensor& tiles, Range tile_rows) {
  const int64_t queries = mask.shape[mask.rank - 2];
  const int64_t keys = mask.shape[mask.rank - 1];
  const int64_t query_stride = mask.strides[mask.rank - 2] * size_of(mask.dtype);
  const int64_t rows_per_matrix = tiles.shape[tiles.rank - 2];
  for (int64_t tile_row = tile_rows.begin; tile_row < tile_rows.end; ++tile_row) {
    const int64_t first_query = tile_row % rows_per_matrix * kMaskTileQueries;
    const int64_t height = std::min(kMaskTileQueries, queries - first_query);
    const Row top = row_of(mask, tile_row / rows_per_matrix * queries + first_query);
    const Row out = row_of(tiles, tile_row);
    for (int64_t key = 0; key < keys; key += kMaskTileKeys) {
      MaskSurvey survey;
      Row row = top.from(key);
      for (int64_t query = 0; query < height; ++query, row.data += query_stride) {
        survey.add(row, std::min(kMaskTileKeys, keys - key));
      }
      *out.from(key / kMaskTileKeys).data = static_cast<std::byte>(survey.result());
    }
  }
}

void merge_states(std::span<const AttentionState> states, const AttentionState& result,
                  Range rows) {
  const int64_t size = result.out.shape[result.out.rank - 1];
  alignas(Float) float values[kPiece];
  alignas(Float) float sums[kPiece];
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const auto lse_of = [row](const AttentionState& state) {
      return load_whole<float>(address_of(state.lse, state.lse.rank, row));
    };
    float top = -kInfinity;
    for (const AttentionState& state : states) top = std::max(top, lse_of(state));
    float total = 0;
    for (int64_t begin = 0; begin < size; begin += kPiece) {
      const int64_t count = std::min(kPiece, size - begin);
      std::memset(sums, 0, round_up(count, kLanes) * sizeof(float));
      total = 0;
      for (const AttentionState& state : states) {
        if (lse_of(state) == -kInfinity) continue;
        const float share = expf(lse_of(state) - top);
        total += share;
        read_row(row_of(state.out, row).from(begin), count, values);
        for (int64_t index = 0; index < count; index += kLanes) {
          store(sums + index, fma(load(values + index), splat(share), load(sums + index)));
        }
      }
      write_row(sums, total == 0 ? 0 : 1 / total, count, row_of(result.out, row).from(begin));
    }
    const float lse = top + logf(total);
    std::memcpy(address_of(result.lse, result.lse.rank, row), &lse, sizeof(lse));
  }
}

void softcap(const Tensor& x, float cap, const Tensor& out, Range elements) {
  const int64_t size = x.shape[x.rank - 1];
  alignas(Float) float values[kPiece];
  for (int64_t element = elements.begin; element < elements.end;) {
    const int64_t column = element % size;
    const int64_t count = std::min({kPiece, size - column, elements.end - element});
    read_row(row_of(x, element / size).from(column), count, values);
    for (int64_t index = 0; index < count; index += kLanes) {
      store(values + index, soft_cap(load(values + index), cap, 1 / cap));
    }
    write_row(values, 1, count, row_of(out, element / size).from(column));
    element += count;
  }
}

constexpr RowKernels kKernels{append, classify_mask, merge_states, softcap};

}  // namespace
}  // namespace foveal::cpu::FOVEAL_NAMESPACE

FOVEAL_EXPORT_KERNELS(RowKernels)
