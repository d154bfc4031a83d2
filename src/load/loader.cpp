#include "load/loader.hpp"

#include <algorithm>
#include <cstring>

#include "backends/cpu/ops/kernels.hpp"
#include "load/matrix_reader.hpp"

namespace foveal {

Loader::Loader(const Checkpoint& checkpoint, std::optional<Format> quantize)
    : checkpoint_(checkpoint), packing_(read_packing(checkpoint.config)), quantize_(quantize) {
  for (const auto& [name, tensor] : checkpoint.tensors) tensors_.emplace(name, Entry{&tensor});
  rename({{".qweight", ".weight"},
          {".weight_packed", ".weight"},
          // MLX's
          {".switch_mlp.", ".experts."},
          {".switch_glu.", "."},
          {".embed_q.", ".k_b_proj."},
          {".unembed_out.", ".v_b_proj."}});
}

void Loader::rename(const Renames& parts) {
  for (const auto& [old, entry] : std::exchange(tensors_, {})) {
    std::string name = old;
    for (const auto& [from, to] : parts) {
      const std::string_view part = from.substr(from.starts_with('^') ? 1 : 0);
      const size_t at = name.find(part);
      if (at == 0 || (at != name.npos && part == from)) name.replace(at, part.size(), to);
    }
    if (!tensors_.emplace(name, entry).second) entry.tensor->refuse("is a second ", name);
  }
}

void Loader::replace(const std::string& name, StoredTensor tensor, std::vector<std::byte> bytes) {
  Entry& entry = tensors_[name];
  const auto own = std::make_shared<std::tuple<StoredTensor, std::vector<std::byte>, Entry>>(
      std::move(tensor), std::move(bytes), entry);  // whose bytes the new one may still have
  auto& [stored, memory, earlier] = *own;
  if (!memory.empty()) stored.bytes = memory;
  entry = {&stored, false, own};
}

bool Loader::are_same(const std::string& name, const std::string& other) const {
  if (!has(name) || !has(other)) return false;
  const StoredTensor& first = *tensors_.at(name).tensor;
  const StoredTensor& second = *tensors_.at(other).tensor;
  const bool same = first.type == second.type && first.bytes.size() == second.bytes.size() &&
                    std::memcmp(first.bytes.data(), second.bytes.data(), first.bytes.size()) == 0;
  checkpoint_.release(second.bytes);
  return same;
}

void Loader::skip(const std::string& prefix) {
  for (auto each = tensors_.lower_bound(prefix);
       each != tensors_.end() && each->first.starts_with(prefix); ++each) {
    each->second.used = true;
  }
}

std::vector<std::pair<std::string_view, const StoredTensor*>> Loader::unused() const {
  std::vector<std::pair<std::string_view, const StoredTensor*>> left;
  for (const auto& [name, entry] : tensors_) {
    if (!entry.used) left.emplace_back(name, entry.tensor);
  }
  return left;
}

const StoredTensor& Loader::find(const std::string& name) {
  if (!has(name)) refuse("the weights lack the tensor ", name);
  Entry& entry = tensors_.at(name);
  entry.used = true;
  return *entry.tensor;
}

Row Loader::row(const std::string& name, const std::vector<int64_t>& shape, int64_t index) {
  const StoredTensor& tensor = find(name);
  tensor.check_shape(shape);
  const Format format = tensor.checked_format();
  if (!is_float(format)) tensor.refuse("has type ", tensor.type, ", but must be F32, F16 or BF16");
  const DType dtype = dtype_of(format);
  const Row first{const_cast<std::byte*>(tensor.bytes.data()), dtype, size_of(dtype)};
  return first.from(index == 0 ? 0 : index * shape.back());
}

std::vector<float> Loader::floats(const std::string& name, const std::vector<int64_t>& shape,
                                  bool counted) {
  const Row stored = row(name, shape);
  std::vector<float> values(product(shape));
  cpu::token_kernels().convert(stored, std::ssize(values),
                               {reinterpret_cast<std::byte*>(values.data()), DType::kFloat32, 4});
  if (counted) parameters_ += std::ssize(values);
  return values;
}

std::vector<int64_t> Loader::integers(const std::string& name, const std::vector<int64_t>& shape,
                                      Range allowed) {
  const StoredTensor& tensor = find(name);
  tensor.check_shape(shape);
  if (tensor.type != "I32" && tensor.type != "I64") {
    tensor.refuse("has type ", tensor.type, ", but must be I32 or I64");
  }
  const int64_t size = tensor.type == "I32" ? 4 : 8;
  tensor.check_bytes(product(shape) * size);
  std::vector<int64_t> values(product(shape));
  for (const std::byte* next = tensor.bytes.data(); int64_t& value : values) {
    std::memcpy(&value, std::exchange(next, next + size), size);
    if (size == 4) value = static_cast<int32_t>(value);
    if (!allowed.contains(value)) {
      tensor.refuse("holds ", value, ", but must hold ", allowed.begin, " to ", allowed.end - 1);
    }
  }
  parameters_ += std::ssize(values);
  return values;
}

StoredMatrix Loader::matrix(const std::string& name, const std::vector<int64_t>& shape,
                            int64_t index) {
  StoredMatrix matrix = MatrixReader(*this, name, shape, index).read(packing_);
  const std::string module = name.substr(0, name.rfind('.'));
  if (shape.size() == 2 && has(module + ".lora_b")) {
    matrix.adapter = std::make_shared<LowRank>(low_rank(module, matrix.rows, matrix.columns));
  }
  return matrix;
}

LowRank Loader::low_rank(const std::string& module, int64_t rows, int64_t columns) {
  const auto read = [&](const char* ending, int64_t outputs, int64_t inputs) {
    return MatrixReader(*this, module + ending, {outputs, inputs}, 0).read(Packing::kByOutput);
  };
  const StoredTensor& second = find(module + ".lora_b");
  const int64_t rank = second.shape.size() == 2 ? second.shape[1] : 0;
  if (rank < 1 || rank > kMaxRank) {
    second.refuse("has shape ", Shape{second.shape}, ", but must be a matrix with a rank of 1 to ",
                  kMaxRank);
  }
  LowRank pair;
  if (!module.starts_with("model.embed_tokens")) {
    pair = {read(".lora_a", rank, columns), read(".lora_b", rows, rank)};
  } else if (has(module + ".lora_a")) {
    pair = {read(".lora_a", rows, rank), read(".lora_b", columns, rank)};
  } else {
    row(module + ".lora_a_transposed", {rank, rows});  // refuses all but floats
    pair = {transposed(read(".lora_a_transposed", rank, rows)), read(".lora_b", columns, rank)};
  }
  pair.up.factor *= second.factor;
  return pair;
}

Format Loader::format_for(Format stored, int64_t inputs, Precision precision) const {
  using enum Format;
  if (!quantize_ || precision == Precision::kExact || !is_plain(stored) || inputs % 32 != 0) {
    return stored;
  }
  // Errors in the head go straight into the logits, and a prompt hardly uses it.
  if (quantize_ == kInt8 && precision == Precision::kLogits) return kQ8_0;
  if (quantize_ != kQ4_K) return *quantize_;
  const bool wide = inputs % 256 == 0;
  return precision == Precision::kUsual ? (wide ? kQ4_K : kQ5_0) : (wide ? kQ6_K : kQ8_0);
}

Projection Loader::projection(const StoredMatrix& matrix, std::optional<Row> bias,
                              Precision precision) {
  const Format format = format_for(matrix.format, matrix.columns, precision);
  parameters_ += matrix.rows * (matrix.columns + (bias ? 1 : 0));
  parameters_by_format_[format] += matrix.rows * matrix.columns;
  has_quantized_ |= format != matrix.format;
  return {matrix, format, bias};
}

Projection Loader::with_bounds(Projection projection, const std::string& module) {
  if (!wants_vision_tower || !has(module + ".input_min")) return projection;
  const auto bounds = [&](const std::string& side) {
    return Bounds{floats(module + side + "_min", {1})[0], floats(module + side + "_max", {1})[0]};
  };
  projection.input_bounds = bounds(".input");
  projection.output_bounds = bounds(".output");
  return projection;
}

Projection Loader::linear(const std::string& name, int64_t outputs, int64_t inputs, bool biased,
                          Precision precision) {
  const StoredMatrix weight = matrix(name + ".weight", {outputs, inputs});
  const auto bias = biased ? std::optional(row(name + ".bias", {outputs})) : std::nullopt;
  return with_bounds(projection(weight, bias, precision), name);
}

std::vector<Projection> Loader::linears(const std::string& prefix, const std::vector<Part>& parts,
                                        const std::string& fused, int64_t inputs, bool biased) {
  int64_t total = 0;
  for (const Part& part : parts) total += part.outputs;
  std::vector<Projection> projections;
  for (int64_t first = 0; const auto& [name, outputs, precision] : parts) {
    const StoredMatrix weight =
        has(fused + ".weight") ? matrix(fused + ".weight", {total, inputs}).part(first, outputs)
                               : matrix(prefix + name + ".weight", {outputs, inputs});
    std::optional<Row> bias;
    if (biased) {
      bias = has(fused + ".bias") ? row(fused + ".bias", {total}).from(first)
                                  : row(prefix + name + ".bias", {outputs});
    }
    projections.push_back(with_bounds(projection(weight, bias, precision), prefix + name));
    first += outputs;
  }
  return projections;
}

Format Loader::commonest_format() const {
  return std::ranges::max_element(parameters_by_format_, {},
                                  [](const auto& item) { return item.second; })
      ->first;
}

}  // namespace foveal
