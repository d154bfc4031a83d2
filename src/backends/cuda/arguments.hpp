// From the host's descriptions of arrays and lists to the kernels'.
#pragma once

#include <cstring>
#include <vector>

#include "backends/cuda/kernels.hpp"
#include "backends/cuda/runtime.hpp"
#include "backends/gpu/delta_rounds.hpp"
#include "core/error.hpp"
#include "core/tensor.hpp"

namespace foveal::cuda {

inline std::byte* checked_address(void* data, DType dtype) {
  require(reinterpret_cast<uintptr_t>(data) % size_of(dtype) == 0, "an array of ", dtype,
          " is at an address that is no multiple of its elements' size, which CUDA needs");
  return static_cast<std::byte*>(data);
}

/// From this batch entry and token on.
inline View view_of(const Rows& rows, int64_t batch = 0, int64_t token = 0) {
  if (!rows || rows.data == nullptr)
    return {.dtype = rows.dtype, .size = static_cast<int>(rows.size)};
  const auto address = reinterpret_cast<intptr_t>(rows.data);
  const int64_t steps = rows.batch_stride | rows.head_stride | rows.token_stride;
  return {checked_address(rows.address(batch, 0, token), rows.dtype),
          rows.dtype,
          static_cast<int>(rows.size),
          {rows.batch_stride, rows.head_stride, rows.token_stride, rows.feature_stride},
          rows.contiguous() && (address | steps | rows.size * size_of(rows.dtype)) % 16 == 0};
}

inline Strided strided(const Tensor& tensor) {
  Strided made{checked_address(tensor.data, tensor.dtype), tensor.dtype, tensor.rank};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    made.shape[axis] = tensor.shape[axis];
    made.strides[axis] = tensor.strides[axis] * size_of(tensor.dtype);
  }
  return made;
}

inline int64_t record_bytes(const DeltaProblem& problem, const gpu::DeltaRound& round) {
  return 4 * count_elements({nullptr, DType::kFloat32, round.shape(problem)});
}

inline DeltaArguments delta_arguments(const DeltaProblem& problem, const gpu::DeltaRound& round,
                                      const void* jobs, void* records) {
  const auto view = [](const Tensor& tensor) {
    return tensor.data ? view_of(Rows(tensor)) : View{};
  };
  return {static_cast<const DeltaJob*>(jobs),
          static_cast<float*>(records),
          view(problem.q),
          view(problem.k),
          view(problem.v),
          view(problem.out),
          view(problem.log_decay),
          view(problem.beta),
          view(problem.states),
          view(problem.logs),
          static_cast<const float*>(problem.gates.data),
          static_cast<int>(round.jobs.size()),
          static_cast<int>(round.longest),
          static_cast<int>(problem.heads()),
          static_cast<int>(problem.k.shape[1]),
          problem.scale,
          problem.normalizes,
          problem.tiled,
          problem.only_adds,
          round.chunked};
}

/// Lists that go to the device together.
class Table {
 public:
  template <class T>
  struct Place {
    size_t offset = 0;

    const T* in(const void* table) const {
      return reinterpret_cast<const T*>(static_cast<const std::byte*>(table) + offset);
    }
  };

  template <class List>
  auto add(const List& list) {
    const auto bytes = std::as_bytes(std::span(list));
    const size_t offset = bytes_.size();
    bytes_.insert(bytes_.end(), bytes.begin(), bytes.end());
    bytes_.resize(round_up(std::ssize(bytes_), 8));
    return Place<typename List::value_type>{offset};
  }

  std::span<const std::byte> bytes() const { return bytes_; }

  std::shared_ptr<void> send(void* stream) const {
    std::shared_ptr<void> memory = borrow(std::ssize(bytes_), stream);
    send_words(bytes_.data(), std::ssize(bytes_), memory.get(), stream);
    return memory;
  }

 private:
  std::vector<std::byte> bytes_;
};

}  // namespace foveal::cuda
