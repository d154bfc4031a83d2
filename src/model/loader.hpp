#pragma once

#include <functional>
#include <map>

#include "core/model_backend.hpp"
#include "formats/checkpoint.hpp"

namespace foveal {

struct LoadOptions {
  bool dry = false;                // checks and measures every tensor, but reads none
  std::optional<Format> quantize;  // Q8_0 or Q4_K
  Residence dense = Residence::kCopied;
  Residence experts = Residence::kCopied;
  std::function<void(int64_t bytes)> progress;  // of the weights so far
};

/// Moves a checkpoint's tensors to a backend, one at a time.
class Loader {
 public:
  /// What quantizing may do to a matrix.
  enum class Precision { kUsual, kHigh, kExact };

  Loader(const Checkpoint& checkpoint, ModelBackend& backend, LoadOptions options)
      : checkpoint_(checkpoint), backend_(backend), options_(std::move(options)) {}

  bool has(const std::string& name) const { return checkpoint_.tensors.contains(name); }

  /// Both are empty in a dry run. The second counts them as the model's.
  std::vector<float> floats(const std::string& name, const std::vector<int64_t>& shape);
  std::vector<float> parameters(const std::string& name, const std::vector<int64_t>& shape);
  Array array(const std::string& name, int64_t size, float shift = 0);
  /// Of value_at(index), which a dry run does not call.
  Array array(std::initializer_list<int64_t> shape, const std::function<float(int64_t)>& value_at);

  /// The last two axes of the tensor, at `index` of any before them.
  StoredMatrix matrix(const std::string& name, std::vector<int64_t> shape, int64_t index = 0) const;
  /// The same, but only of float32, float16 or bfloat16.
  StoredMatrix plain_matrix(const std::string& name, const std::vector<int64_t>& shape,
                            int64_t index) const;
  /// The same for `name`_blocks with `name`_scales.
  StoredMatrix mxfp4_matrix(const std::string& name, std::vector<int64_t> shape,
                            int64_t index) const;
  /// The last axis of a plain tensor, at `index` of any before it.
  Row row(const std::string& name, const std::vector<int64_t>& shape, int64_t index = 0) const;

  Projection projection(const StoredMatrix& matrix, std::optional<Row> bias = {},
                        Precision precision = Precision::kUsual) const;
  /// `name`.weight and, if `biased`, `name`.bias.
  Projection linear(const std::string& name, int64_t outputs, int64_t inputs, bool biased = false,
                    Precision precision = Precision::kUsual) const;

  std::shared_ptr<Weights> pack(const std::vector<Projection>& parts, Gate gate = {});
  std::shared_ptr<Weights> pack_expert(std::initializer_list<Projection> parts, Gate gate = {});
  /// A second copy of a matrix, for products along its other axis. Blocks cannot be turned, so
  /// those are decoded.
  std::shared_ptr<Weights> pack_transposed(const StoredMatrix& matrix);

  int64_t parameters() const { return parameters_; }
  int64_t bytes() const { return bytes_; }
  Format commonest_format() const;

 private:
  const StoredTensor& find(const std::string& name, const std::vector<int64_t>& shape) const;
  std::shared_ptr<Weights> place(std::span<const Projection> parts, Gate gate, Residence residence);
  std::shared_ptr<Weights> place_original(std::span<const Projection> parts, Gate gate,
                                          Residence residence);
  std::vector<float> decode(const StoredMatrix& matrix);

  const Checkpoint& checkpoint_;
  ModelBackend& backend_;
  LoadOptions options_;
  int64_t parameters_ = 0;
  int64_t bytes_ = 0;
  std::map<Format, int64_t> parameters_by_format_;
};

StoredMatrix transposed(StoredMatrix plain);

}  // namespace foveal
