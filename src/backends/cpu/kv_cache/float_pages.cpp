// Pages of float32, float16 or bfloat16.
#include "backends/cpu/kv_cache/page_reader.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {
namespace {

template <class T>
using LayoutOf = PageLayout<std::conditional_t<sizeof(T) * kPack == 4, uint32_t, uint16_t>, kPack>;

template <class T, int kRows, int kStrips, class Cell>
[[gnu::noinline]] void multiply_tile(Matrix<Element> left, Matrix<Cell> right, int64_t steps,
                                     Matrix<float> out, bool add, Prefetcher& prefetcher) {
  Prefetcher ahead = prefetcher;
  const auto sums = multiply<kRows, kStrips>(left.data, left.stride, steps, [&](int64_t step) {
    ahead.step();
    return generate<kStrips>(
        [&](int strip) { return load_operand<T>(right[step] + strip * kLanes); });
  });
  prefetcher = ahead;
  if (add) {
    store_sums(sums, out.data, out.stride, true);
  } else {
    store_sums(sums, out.data, out.stride, false);
  }
}

template <class T>
struct FloatPages : LayoutOf<T> {
  using Cell = typename LayoutOf<T>::Cell;
  using Query = Element;
  using LayoutOf<T>::sizes, LayoutOf<T>::steps, LayoutOf<T>::latent, LayoutOf<T>::keys,
      LayoutOf<T>::values, LayoutOf<T>::panel, LayoutOf<T>::value_strips;

  explicit FloatPages(const KvCacheShape& shape) : LayoutOf<T>(shape, false) {}

  int64_t query_stride() const {
    return round_up((steps[0] + steps[1]) * kPack + kOperandElements - 1, 32);
  }

  void put_query(const HeadBuffer& x, int part, Element* query) const {
    to_elements<float>(x.data(), sizes[part], query + part * steps[0] * kPack);
    if (kMatrixUnit)
      store(query + (steps[0] + steps[1]) * kPack, Operand{});  // the last block's rest
  }

  void put_key(const HeadBuffer& x, std::byte* page, int part, int64_t place) const {
    const Matrix<Cell> out = keys(page, part).from(0, place);
    const int64_t count = steps[part];
    T rounded[kMaxHeadSize];
    for (int64_t index = 0; index < sizes[part]; index += kLanes) {
      store<T>(rounded + index, load(&x[index]));
    }
    for (int64_t step = 0; step < count; ++step) {
      *out[step] = load_whole<Cell>(rounded + step * kPack);
    }
    // The next token shares cells with this one among the values, so it must not be a stale NaN.
    if (latent && (place + 1) % kPack != 0) {
      for (int64_t step = 0; step < count; ++step) out[step][1] = 0;
    }
  }

  void get_key(std::byte* page, int part, int64_t place, HeadBuffer& out) const {
    Cell cells[kMaxHeadSize];
    const Matrix<Cell> column = keys(page, part).from(0, place);
    for (int64_t step = 0; step < steps[part]; ++step) cells[step] = *column[step];
    read_row<T>({reinterpret_cast<std::byte*>(cells), {}, kSize<T>}, sizes[part], out.data());
  }

  void put_value(const HeadBuffer& x, std::byte* page, int64_t place) const {
    for (int64_t feature = 0; feature < value_strips * kLanes; feature += kLanes) {
      Cell* cells = panel(values(page), feature)[place / kPack];
      if constexpr (kPack == 1) {
        store<T>(cells, load(&x[feature]));
      } else {
        insert_elements<kPack>(cells, widen(encode<T>(load(&x[feature]))), place % kPack);
      }
    }
  }

  void transpose(std::byte* page, uint32_t* out, Prefetcher& prefetcher) const {
    transpose_keys(*this, page, out, prefetcher,
                   [](const Cell* cells) { return load_operand<T>(cells); });
  }

  static void restore(float* /*state*/, int64_t /*size*/) {}

#ifdef FOVEAL_MATRIX_UNIT
  void score(Matrix<Element> queries, int64_t rows, std::byte* page, Matrix<float> scores,
             Prefetcher& prefetcher) {
    multiply_cells<amx::Product::kBfloat16>(unit, queries, rows, keys(page, 0),
                                            {0, steps[0] + steps[1]}, scores, false, prefetcher);
  }

  void accumulate(Matrix<Element> weights, int64_t rows, std::byte* page, uint32_t* transposed,
                  Range seen, Matrix<float> states, Prefetcher& prefetcher) {
    const Range some{seen.begin / kPack, ceil_div(seen.end, kPack)};
    for (int64_t feature = 0; feature < value_strips * kLanes; feature += kPanelFeatures) {
      multiply_cells<amx::Product::kBfloat16>(unit, weights, rows,
                                              panel(latent ? transposed : values(page), feature),
                                              some, states.from(0, feature), true, prefetcher);
    }
  }

  MatrixUnit unit;
#else
  template <int kRows>
  FOVEAL_INLINE void score(Matrix<Element> queries, Constant<kRows> /*rows*/, std::byte* page,
                           Matrix<float> scores, Prefetcher& prefetcher) const {
    for (int64_t token = 0; token < kPageSize; token += kTileStrips * kLanes) {
      multiply_tile<T, kRows, kTileStrips>(queries, keys(page, 0).from(0, token),
                                           steps[0] + steps[1], scores.from(0, token), false,
                                           prefetcher);
    }
  }

  template <int kRows>
  FOVEAL_INLINE void accumulate(Matrix<Element> weights, Constant<kRows> /*rows*/, std::byte* page,
                                uint32_t* transposed, Range seen, Matrix<float> states,
                                Prefetcher& prefetcher) const {
    const Range some{seen.begin / kPack, ceil_div(seen.end, kPack)};
    const auto add = [&]<class Stored>(Stored, auto* cells) {
      for_each_tile_of_strips(value_strips, [&](int64_t feature, auto strips) {
        multiply_tile<Stored, kRows, strips()>(weights.from(0, some.begin * kPack),
                                               panel(cells, feature).from(some.begin), some.size(),
                                               states.from(0, feature), true, prefetcher);
      });
    };
    if (latent) return add(Element{}, transposed);
    add(T{}, values(page));
  }
#endif
};

const KvCacheKernels& kernels_for([[maybe_unused]] DType dtype) {
#ifndef FOVEAL_BFLOAT16_DOT
  if (dtype == DType::kFloat16) return kKvCacheKernels<FloatPages<Float16>>;
  if (dtype == DType::kBfloat16) return kKvCacheKernels<FloatPages<Bfloat16>>;
#endif
  return kKvCacheKernels<FloatPages<Element>>;
}

constexpr FloatCacheKernels kKernels{kernels_for};

}  // namespace
}  // namespace foveal::cpu::FOVEAL_NAMESPACE

FOVEAL_EXPORT_KERNELS(FloatCacheKernels)
