#include "load/matrix_reader.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

namespace foveal {
namespace {

void check_type(const StoredTensor& tensor, std::initializer_list<std::string_view> types) {
  if (std::ranges::count(types, tensor.type) > 0) return;
  std::string list;
  for (const std::string_view type : types) list.append(list.empty() ? "" : " or ").append(type);
  tensor.refuse("has type ", tensor.type, ", but must be ", list);
}

/// From the end. A tensor with too few axes has 1 for those that it lacks.
int64_t axis_of(const StoredTensor& tensor, size_t place) {
  return place <= tensor.shape.size() ? tensor.shape[tensor.shape.size() - place] : 1;
}

/// Of words that are `stride` bytes apart, each with 32 bits of entries.
Field::Axis packed(int bits, int64_t stride = 4, bool interleaved = false) {
  return {stride, 1, std::countr_zero<unsigned>(32 / bits), interleaved};
}

/// Powers of two, as float32.
void widen_exponents(Field& scales) {
  const auto values = std::make_shared<std::vector<float>>();
  for (const std::byte exponent : scales.bytes) {
    values->push_back(std::ldexp(1.0F, std::to_integer<int>(exponent) - 127));
  }
  scales.bytes = std::as_bytes(std::span(*values));
  scales.memory = values;
  scales.dtype = DType::kFloat32;
  scales.bits = 32;
  scales.rows.stride *= 4;
  scales.columns.stride *= 4;
}

/// Of `count` codes in so many bytes.
int code_bits(const StoredTensor& tensor, int64_t bytes, int64_t count) {
  if (bytes == count || 2 * bytes == count) return static_cast<int>(8 * bytes / count);
  tensor.refuse("has shape ", Shape{tensor.shape}, ", but the config implies ", count,
                " codes along it, and foveal reads those of 4 and 8 bits");
}

}  // namespace

MatrixReader::MatrixReader(Loader& loader, std::string name, std::vector<int64_t> shape,
                           int64_t index)
    : loader_(loader),
      name_(std::move(name)),
      module_(name_.substr(0, name_.ends_with(".weight") ? name_.rfind('.') : name_.size())),
      stack_(shape.begin(), shape.end() - 2),
      index_(index),
      matrix_{.rows = shape.end()[-2], .columns = shape.back()} {}

StoredMatrix MatrixReader::read(Packing packing) {
  if (loader_.has(name_ + "_blocks")) {
    read_gpt_oss();
  } else if (const StoredTensor& weights = loader_.find(name_); weights.format) {
    read_whole(weights);
  } else if (packing != Packing::kByOutput) {
    read_gptq_or_awq(packing);
  } else {
    read_by_output(weights);
  }
  const FormatTraits& traits = traits_of(matrix_.format);
  if (matrix_.columns % traits.block != 0) {
    loader_.refuse(name_, " has rows of ", matrix_.columns, ", but ", traits.name,
                   " has blocks of ", traits.block);
  }
  matrix_.factor = read_factor(first_of({module_ + ".scale", name_ + "_scale_2"})) /
                   read_factor(name_ + "_global_scale");
  return matrix_;
}

void MatrixReader::read_whole(const StoredTensor& weights) {
  std::vector<int64_t> shape = stack_;
  shape.insert(shape.end(), {matrix_.rows, matrix_.columns});
  weights.check_shape(shape);
  matrix_.format = weights.checked_format();
  const FormatTraits& traits = traits_of(matrix_.format);
  matrix_.column_bytes = traits.block_bytes;
  matrix_.row_bytes = matrix_.columns / traits.block * traits.block_bytes;
  matrix_.data = weights.bytes.data() + index_ * matrix_.rows * matrix_.row_bytes;
  if (!is_plain(matrix_.format) || is_float(matrix_.format) || loader_.is_gguf()) return;

  const StoredTensor& scales = loader_.find(first_of({name_ + "_scale_inv", name_ + "_scale"}));
  check_type(scales, {"F32", "F16", "BF16", "F8_E8M0"});
  matrix_.scales = tiled(scales);
  if (scales.type == "F8_E8M0") widen_exponents(matrix_.scales);
  if (matrix_.scales.columns.tile < std::min(kFloat8Block, matrix_.columns)) {
    scales.refuse("has shape ", Shape{scales.shape}, ", but float8 needs a scale for each ",
                  kFloat8Block, " inputs or more");
  }
}

/// Both lie transposed. GPTQ packs the codes of an output together, and AWQ those of an input.
void MatrixReader::read_gptq_or_awq(Packing packing) {
  const bool awq = packing == Packing::kAwq;
  const int64_t rows = matrix_.rows;
  const int64_t columns = matrix_.columns;
  const StoredTensor& codes = loader_.find(name_);
  const StoredTensor& scales = loader_.find(module_ + ".scales");
  const StoredTensor& zeros = loader_.find(module_ + ".qzeros");
  check_type(codes, {"I32"});
  check_type(zeros, {"I32"});
  const int bits = code_bits(codes, 4 * axis_of(codes, awq ? 1 : 2), awq ? rows : columns);
  const int64_t words = ceil_div(rows * bits, 32);
  matrix_.codes = field(codes, {awq ? columns : columns * bits / 32, awq ? words : rows}, 32);
  matrix_.codes.rows = awq ? packed(bits, 4, true) : Field::Axis{4};
  matrix_.codes.columns = awq ? Field::Axis{4 * words} : packed(bits, 4 * rows);
  matrix_.scales = tiled(scales, true);
  matrix_.zero_points = field(zeros, {ceil_div(columns, matrix_.scales.columns.tile), words}, 32);
  matrix_.zero_points.rows = packed(bits, 4, awq);
  matrix_.zero_points.columns = {4 * words, matrix_.scales.columns.tile};
  matrix_.codes.bits = matrix_.zero_points.bits = bits;
  matrix_.zero = packing == Packing::kGptq ? 1 : 0;
  choose_affine_format(scales, false);
  read_order(module_ + ".g_idx", matrix_.scales.columns.tile);
}

void MatrixReader::read_by_output(const StoredTensor& codes) {
  const std::string scales_name = first_of({name_ + "_scale", module_ + ".scales"});
  if (!loader_.has(scales_name)) codes.checked_format();
  check_type(codes, {"I32", "U32", "I8", "U8"});
  const int word_bytes = codes.type.ends_with("32") ? 4 : 1;
  const int64_t row_bytes = word_bytes * axis_of(codes, 1);
  const int bits = code_bits(codes, row_bytes, matrix_.columns);
  matrix_.codes = field(codes, {matrix_.rows, row_bytes / word_bytes}, 8 * word_bytes);
  matrix_.codes.bits = bits;
  matrix_.codes.rows = {row_bytes};
  matrix_.codes.columns = packed(bits);

  const StoredTensor& scales = loader_.find(scales_name);
  matrix_.scales = tiled(scales);
  const int64_t group = matrix_.scales.columns.tile;
  if (matrix_.scales.bits == 8) {
    if (bits != 4 || (group != 16 && group != 32)) {
      scales.refuse("has a byte for each ", group, " codes of ", bits,
                    " bits, but foveal reads such scales only for MXFP4 and NVFP4");
    }
    matrix_.codes.dtype = DType::kUint8;  // DeepSeek calls them I8
    matrix_.format = group == 16 ? Format::kNvfp4 : Format::kMxfp4;
    return;
  }
  if (scales_name.ends_with(".scales")) {
    const StoredTensor& offsets = loader_.find(module_ + ".biases");
    check_type(offsets, {"F32", "F16", "BF16"});
    offsets.check_shape(scales.shape);
    matrix_.offsets = tiled(offsets);
  } else if (!loader_.has(name_ + "_zero_point")) {
    matrix_.zero = 1 << (bits - 1);
  } else if (const StoredTensor& zeros = loader_.find(name_ + "_zero_point"); zeros.type == "I32") {
    const int64_t groups = ceil_div(matrix_.columns, group);
    matrix_.zero_points = field(zeros, {ceil_div(matrix_.rows * bits, 32), groups}, 32);
    matrix_.zero_points.bits = bits;
    matrix_.zero_points.rows = packed(bits, 4 * groups);
    matrix_.zero_points.columns = {4, group};
  } else {
    check_type(zeros, {"I8"});
    zeros.check_shape(scales.shape);
    matrix_.zero_points = tiled(zeros);
    matrix_.zero = (1 << (bits - 1)) - 128;
  }
  choose_affine_format(scales, !matrix_.offsets && !matrix_.zero_points);
  read_order(name_ + "_g_idx", group);
}

void MatrixReader::read_gpt_oss() {
  const StoredTensor& codes = loader_.find(name_ + "_blocks");
  const StoredTensor& scales = loader_.find(name_ + "_scales");
  check_type(codes, {"U8"});
  check_type(scales, {"U8"});
  const int64_t blocks = matrix_.columns / 32;
  matrix_.format = Format::kMxfp4;
  matrix_.codes = field(codes, {matrix_.rows, blocks, 16}, 8);
  matrix_.codes.bits = 4;
  matrix_.codes.rows = {16 * blocks};
  matrix_.codes.columns = packed(4);
  matrix_.scales = field(scales, {matrix_.rows, blocks}, 8);
  matrix_.scales.rows = {blocks};
  matrix_.scales.columns = {1, 32};
}

/// A larger group repeats its scale.
void MatrixReader::choose_affine_format(const StoredTensor& scales, bool symmetric) {
  using enum Format;
  check_type(scales, {"F32", "F16", "BF16"});
  if (matrix_.scales.columns.tile < 32) {
    scales.refuse("has groups of ", matrix_.scales.columns.tile, ", but foveal needs 32 or more");
  }
  const int64_t block =
      std::gcd(std::min<int64_t>(matrix_.scales.columns.tile, 128), matrix_.columns);
  if (matrix_.codes.bits == 4) {
    matrix_.format = block == 128 ? kInt4G128 : block == 64 ? kInt4G64 : symmetric ? kQ4_0 : kQ4_1;
  } else {
    matrix_.format = block == 128  ? kInt8G128
                     : block == 64 ? kInt8G64
                     : symmetric   ? kQ8_0
                                   : kInt8G32;
  }
}

/// The tensor gives the group of each input.
void MatrixReader::read_order(const std::string& name, int64_t group) {
  if (!loader_.has(name)) return;
  const StoredTensor& tensor = loader_.find(name);
  check_type(tensor, {"I32"});
  const std::span bytes = field(tensor, {matrix_.columns}, 32).bytes;
  std::vector<int32_t> groups(matrix_.columns);
  std::memcpy(groups.data(), bytes.data(), bytes.size());
  if (groups[0] == -1) return;  // compressed-tensors never set it
  std::vector<int64_t> order(matrix_.columns);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int64_t input) { return groups[input]; });
  for (int64_t place = 0; place < matrix_.columns; ++place) {
    if (groups[order[place]] != place / group) tensor.refuse("does not make groups of ", group);
  }
  if (!std::ranges::is_sorted(order)) {
    matrix_.order = std::make_shared<const std::vector<int64_t>>(std::move(order));
  }
}

float MatrixReader::read_factor(const std::string& name) {
  if (!loader_.has(name)) return 1;
  const float factor = loader_.floats(name, stack_, false)[index_];
  if (!std::isnormal(factor)) loader_.find(name).refuse("is ", factor, ", which is no scale");
  return factor;
}

Field MatrixReader::field(const StoredTensor& tensor, const std::vector<int64_t>& axes,
                          int bits) const {
  std::vector<int64_t> shape = stack_;
  shape.insert(shape.end(), axes.begin(), axes.end());
  tensor.check_shape(shape);
  tensor.check_bytes(product(shape) * bits / 8);
  const int64_t bytes = product(axes) * bits / 8;
  const DType integers = tensor.type == "I8" ? DType::kInt8 : DType::kUint8;
  return {tensor.bytes.subspan(index_ * bytes, bytes),
          tensor.format ? dtype_of(*tensor.format) : integers, bits};
}

Field MatrixReader::tiled(const StoredTensor& tensor, bool transposed) const {
  check_type(tensor, {"F32", "F16", "BF16", "F8_E4M3", "F8_E8M0", "U8", "I8"});
  const auto tile_of = [](int64_t size, int64_t entries) -> int64_t {
    return std::bit_ceil<uint64_t>(ceil_div(size, std::max<int64_t>(entries, 1)));
  };
  const size_t axes = tensor.shape.size() - std::min(stack_.size(), tensor.shape.size());
  const int64_t last = axes > 0 ? axis_of(tensor, 1) : 1;
  const int64_t before = axes > 1 ? axis_of(tensor, 2) : 1;
  const bool outputs_last = transposed || axes == 1;
  const int64_t row_tile = tile_of(matrix_.rows, outputs_last ? last : before);
  const int64_t column_tile = tile_of(matrix_.columns, outputs_last ? before : last);
  const int64_t rows = ceil_div(matrix_.rows, row_tile);
  const int64_t columns = ceil_div(matrix_.columns, column_tile);

  const int64_t size = tensor.format ? size_of(dtype_of(*tensor.format)) : 1;
  Field entries = field(tensor, {outputs_last ? columns : rows, outputs_last ? rows : columns},
                        static_cast<int>(8 * size));
  entries.rows = {outputs_last ? size : size * columns, row_tile};
  entries.columns = {outputs_last ? size * rows : size, column_tile};
  return entries;
}

std::string MatrixReader::first_of(std::initializer_list<std::string> names) const {
  const auto* found = std::ranges::find_if(names, [&](auto& name) { return loader_.has(name); });
  return found == names.end() ? *names.begin() : *found;
}

}  // namespace foveal
