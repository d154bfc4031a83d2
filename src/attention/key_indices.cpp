#include "attention/key_indices.hpp"

#include <atomic>
#include <cstring>

#include "backends/cpu/parallel.hpp"

namespace foveal {
namespace {

/// Int64 as int32, with a last axis of the low and the high word.
Tensor in_words(const Tensor& indices) {
  Tensor words = insert_axis(indices, indices.rank);
  words.dtype = DType::kInt32;
  words.shape[indices.rank] = size_of(indices.dtype) / 4;
  for (int axis = 0; axis < indices.rank; ++axis) words.strides[axis] *= words.shape[indices.rank];
  words.strides[indices.rank] = 1;
  return words;
}

/// The first entry of a list that is neither -1 nor below `keys`, or else -1.
template <class Index>
int64_t find_stray(Row list, int64_t size, int64_t keys) {
  using Unsigned = std::make_unsigned_t<Index>;
  const auto limit = static_cast<Unsigned>(std::min<int64_t>(keys, INT32_MAX));
  const auto at = [&](int64_t offset) {
    Unsigned index = 0;
    std::memcpy(&index, list.data + offset, sizeof(index));
    return index;
  };
  Unsigned strays = !list.contiguous();
  for (int64_t place = 0; place < size && list.contiguous(); ++place) {
    strays |= at(place * sizeof(Index)) + 1 > limit;  // with no branch, so in vectors
  }
  for (int64_t place = 0; strays != 0 && place < size; ++place) {
    if (at(place * list.stride) + 1 > limit) return static_cast<Index>(at(place * list.stride));
  }
  return -1;
}

void check_on_host(const Plan& plan, const Tensor& indices) {
  const Rows lists(indices);
  const auto find = indices.dtype == DType::kInt32 ? find_stray<int32_t> : find_stray<int64_t>;
  const std::vector<Request>& requests = plan.passes.back().requests;
  for (const Request& request : requests) {
    const int64_t heads = indices.shape[1];
    const auto stray_of = [&](int64_t row) {
      return find(lists.at(request.batch, row % heads, request.first_query + row / heads),
                  lists.size, request.keys.end);
    };
    const int64_t rows = heads * std::min(request.queries, indices.shape[2]);
    std::atomic<bool> found = false;
    cpu::parallel_each(rows, lists.size, [&](int64_t row) {
      if (stray_of(row) != -1) found = true;
    });
    for (int64_t row = 0; found && row < rows; ++row) {
      require(stray_of(row) == -1, "key_indices holds ", stray_of(row), " for query ", row / heads,
              " of request ", &request - requests.data(), ", but must hold -1 or one of its ",
              request.keys.end, " keys", request.keys.end > INT32_MAX ? ", below 2^31 - 1" : "");
    }
  }
}

}  // namespace

KeyLists lists_of(const Tensor& key_indices, std::span<const int64_t> leading,
                  std::string_view axes) {
  const int rank = static_cast<int>(leading.size()) + 1;
  bool fits = key_indices.rank >= 1 && key_indices.rank <= rank;
  const Tensor full = with_rank(key_indices, rank);
  for (int axis = 0; fits && axis + 1 < rank; ++axis) {
    fits = full.shape[axis] == 1 || full.shape[axis] == leading[axis];
  }
  require(fits, "key_indices has shape ", shape_of(key_indices),
          ", but all its axes but the last must broadcast to ", Shape{leading}, ": ", axes);
  check_range("the last axis of key_indices", full.shape[rank - 1], 0, kMaxListedKeys);
  return {full.shape[rank - 1], without_repeats(full).shape[rank - 3] > 1};
}

Rows checked_key_indices(const Plan& plan, const Tensor& key_indices) {
  const Tensor full = with_rank(key_indices, 4);
  Tensor distinct = without_repeats(full);
  std::vector<int64_t> downloaded;
  if (full.device != Device::kCpu && count_elements(full) > 0) {
    downloaded.resize(ceil_div(count_elements(distinct) * size_of(full.dtype), 8));
    const Tensor host(downloaded.data(), full.dtype, shape_of(distinct).sizes);
    DeviceBackend& backend = device_backend(full.device);
    backend.synchronize();  // they may come from a stream of the caller's
    backend.copy(in_words(distinct), in_words(host));
    distinct = host;
  }
  if (count_elements(full) > 0) check_on_host(plan, distinct);
  Rows low_words(full);
  low_words.dtype = DType::kInt32;
  return low_words;
}

}  // namespace foveal
