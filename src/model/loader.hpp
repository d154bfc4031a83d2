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

/// Projections that are still in the checkpoint, until a Placer moves them.
struct StoredWeights : Weights {
  enum Role { kDense, kExpert, kTransposed };

  StoredWeights(std::vector<Projection> parts, Gate gate, Role role)
      : Weights(summary_of(parts, gate, [](const Projection&) { return 0; })),
        parts(std::move(parts)),
        gate(gate),
        role(role) {}

  std::vector<Projection> parts;
  Gate gate;
  Role role;
};

/// Finds and checks a checkpoint's tensors. It reads only the small ones, and gives the matrices as
/// StoredWeights.
class Loader {
 public:
  /// What quantizing may do to a matrix.
  enum class Precision { kUsual, kHigh, kExact };

  Loader(const Checkpoint& checkpoint, ModelBackend& backend, LoadOptions options)
      : checkpoint(checkpoint), backend(backend), options(std::move(options)) {}

  bool has(const std::string& name) const { return checkpoint.tensors.contains(name); }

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

  std::shared_ptr<Weights> declare(const std::vector<Projection>& parts, Gate gate = {});
  std::shared_ptr<Weights> declare_expert(std::initializer_list<Projection> parts, Gate gate = {});
  /// A second copy of a matrix, for products along its other axis.
  static std::shared_ptr<Weights> declare_transposed(const StoredMatrix& matrix);

  int64_t parameters() const { return parameters_; }
  Format commonest_format() const;

  const Checkpoint& checkpoint;
  ModelBackend& backend;
  const LoadOptions options;

 private:
  const StoredTensor& find(const std::string& name, const std::vector<int64_t>& shape) const;
  std::shared_ptr<Weights> count(std::vector<Projection> parts, Gate gate,
                                 StoredWeights::Role role);

  int64_t parameters_ = 0;
  std::map<Format, int64_t> parameters_by_format_;
};

inline bool is_float(Format format) { return format <= Format::kBfloat16; }

StoredMatrix transposed(StoredMatrix plain);

}  // namespace foveal
