#include "attention/checks.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <sstream>

namespace foveal {
namespace {

std::string list(Types types) {
  std::ostringstream text;
  for (size_t index = 0; index < types.size(); ++index) {
    text << (index == 0 ? "" : index + 1 == types.size() ? " or " : ", ") << types[index];
  }
  return text.str();
}

template <class T>
int64_t read(const std::byte* address) {
  T value = 0;
  std::memcpy(&value, address, sizeof(value));
  return value;
}

}  // namespace

const Argument& Argument::holds(Types types, Device device) const {
  if (!*this) return *this;
  const Tensor& tensor = *tensor_;
  require(tensor.rank >= 0 && tensor.rank <= Tensor::kMaxRank, name_, " has ", tensor.rank,
          " axes, but may have at most ", Tensor::kMaxRank);
  int64_t elements = 1;
  for (const int64_t size : shape_of(tensor).sizes) {
    require(size >= 0 && size <= kMaxPosition && !__builtin_mul_overflow(elements, size, &elements),
            name_, " has shape ", shape_of(tensor), ", which is negative or too large");
  }
  require(tensor.data != nullptr || elements == 0, name_, " has shape ", shape_of(tensor),
          ", but its data is null");
  if (std::ranges::find(types, tensor.dtype) == types.end()) {
    fail(ErrorCode::kUnsupportedType, name_, " has type ", tensor.dtype, ", but needs ",
         list(types));
  }
  require(tensor.device == device, name_, " is on device ", tensor.device, ", but needs to be on ",
          device);
  require(tensor.buffer_offset == 0 || device == Device::kWebGpu, name_,
          " has a buffer_offset, which is only for WebGPU");
  return *this;
}

const Argument& Argument::has_rank(int rank, std::string_view axes) const {
  if (!*this) return *this;
  require(tensor_->rank == rank, name_, " has shape ", shape_of(*tensor_), ", but needs ", rank,
          rank == 1 ? " axis: " : " axes: ", axes);
  return *this;
}

const Argument& Argument::has_shape(std::span<const int64_t> shape, std::string_view axes) const {
  if (!*this) return *this;
  require(std::ranges::equal(shape_of(*tensor_).sizes, shape), name_, " has shape ",
          shape_of(*tensor_), ", but needs ", Shape{shape}, ": ", axes);
  return *this;
}

const Argument& Argument::is_apart_from(std::initializer_list<Argument> others) const {
  if (!*this) return *this;
  require(!overlaps_itself(*tensor_), name_, " has strides ",
          Shape{std::span(tensor_->strides).first(tensor_->rank)},
          ", which overlap its own elements, but needs memory for each");
  for (const Argument& other : others) {
    require(!other || !overlap(*tensor_, *other), name_, " overlaps ", other.name_,
            ", but needs memory of its own");
  }
  return *this;
}

const Argument& Argument::is_same_as_or_apart_from(const Argument& other) const {
  const bool same = tensor_->data == other->data &&
                    tensor_->buffer_offset == other->buffer_offset &&
                    tensor_->dtype == other->dtype && tensor_->rank == other->rank &&
                    tensor_->strides == other->strides;
  return same ? is_apart_from({}) : is_apart_from({other});
}

std::vector<int64_t> Argument::indices(int64_t least, int64_t most) const {
  holds(kIndexTypes, Device::kCpu);
  if (tensor_->rank != 0) has_rank(1, "a list of integers");
  std::vector<int64_t> values(count_elements(*tensor_));
  for (int64_t index = 0; index < std::ssize(values); ++index) {
    const std::byte* address = address_of(*tensor_, tensor_->rank, index);
    const int64_t value =
        tensor_->dtype == DType::kInt32 ? read<int32_t>(address) : read<int64_t>(address);
    require(value >= least && value <= most, name_, "[", index, "] is ", value,
            ", but must be from ", least, " to ", most);
    values[index] = value;
  }
  return values;
}

std::vector<int64_t> Argument::per_request(int64_t requests, int64_t least, int64_t most) const {
  std::vector<int64_t> values = indices(least, most);
  if (values.size() == 1) values.resize(requests, int64_t{values[0]});
  require(std::ssize(values) == requests, name_, " has ", values.size(),
          " entries, but needs one, or one for each of ", requests, " requests");
  return values;
}

std::vector<int64_t> Argument::indptr(int64_t most) const {
  std::vector<int64_t> values = indices(0, most);
  require(!values.empty(), name_, " is empty, but needs one entry more than there are requests");
  for (size_t index = 1; index < values.size(); ++index) {
    require(values[index] >= values[index - 1], name_, " runs backwards from ", values[index - 1],
            " to ", values[index], " at entry ", index, ", but must never fall");
  }
  return values;
}

void check_range(std::string_view name, int64_t value, int64_t least, int64_t most) {
  require(value >= least && value <= most, name, " is ", value, ", but must be from ", least,
          " to ", most);
}

void check_finite(std::string_view name, double value) {
  require(std::abs(value) <= std::numeric_limits<float>::max(), name, " is ", value,
          ", but must be a finite number within the range of float32");
}

void check_positive(std::string_view name, double value) {
  require(value >= 1e-37 && value <= 1e37, name, " is ", value,
          ", but must be a positive, finite number (1e-37 to 1e37)");
}

}  // namespace foveal
