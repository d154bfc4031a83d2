// Checks on arguments. Each error names the argument, what it got and what it needs.
#pragma once

#include <initializer_list>
#include <string_view>
#include <vector>

#include "attention/devices.hpp"
#include "core/error.hpp"

namespace foveal {

// Whether views share memory. Both may answer yes for exotic strides that in fact interleave.
bool overlap(const Tensor& a, const Tensor& b);
bool overlaps_itself(const Tensor& tensor);

using Types = std::span<const DType>;
inline constexpr DType kFloat32Only[] = {DType::kFloat32};
inline constexpr DType kUint8Only[] = {DType::kUint8};
inline constexpr DType kInt32Only[] = {DType::kInt32};
inline constexpr DType kIndexTypes[] = {DType::kInt32, DType::kInt64};
inline constexpr DType kFloatTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBfloat16};
inline constexpr DType kMaskTypes[] = {DType::kBool, DType::kFloat32, DType::kFloat16,
                                       DType::kBfloat16};
inline constexpr DType kStorageTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBfloat16,
                                          DType::kFloat8E4M3, DType::kFloat8E5M2};

/// A tensor and what the caller calls it. Absent if the caller left an optional one out.
class Argument {
 public:
  Argument(std::string_view name, const Tensor& tensor) : name_(name), tensor_(&tensor) {}
  Argument(std::string_view name, const std::optional<Tensor>& tensor)
      : name_(name), tensor_(tensor ? &*tensor : nullptr) {}

  explicit operator bool() const { return tensor_ != nullptr; }
  const Tensor& operator*() const { return *tensor_; }
  const Tensor* operator->() const { return tensor_; }
  std::string_view name() const { return name_; }

  // An absent argument passes every check.

  /// Is a well-formed view, of one of `types`, on `device`.
  const Argument& holds(Types types, Device device) const;
  /// `axes` says what the sizes stand for, as in "[batch, heads]".
  const Argument& has_rank(int rank, std::string_view axes) const;
  const Argument& has_shape(std::span<const int64_t> shape, std::string_view axes) const;
  const Argument& has_shape(std::initializer_list<int64_t> shape, std::string_view axes) const {
    return has_shape(std::span(shape.begin(), shape.size()), axes);
  }
  /// Can be written: no two of its elements, and none of it and `others`, share memory.
  const Argument& is_apart_from(std::initializer_list<Argument> others) const;
  /// Likewise, but it may be the very same view as `other`.
  const Argument& is_same_as_or_apart_from(const Argument& other) const;

  /// The values of an index array in host memory, each within `least` to `most`.
  std::vector<int64_t> indices(int64_t least, int64_t most) const;
  /// Likewise, for one value that serves all `requests` or else one for each.
  std::vector<int64_t> per_request(int64_t requests, int64_t least, int64_t most) const;
  /// Likewise, for offsets that never fall.
  std::vector<int64_t> indptr(int64_t most) const;

 private:
  std::string_view name_;
  const Tensor* tensor_;
};

void check_range(std::string_view name, int64_t value, int64_t least, int64_t most);
/// Is finite as a float32.
void check_finite(std::string_view name, double value);
/// Is above zero, and both it and its reciprocal are normal as float32.
void check_positive(std::string_view name, double value);

}  // namespace foveal
