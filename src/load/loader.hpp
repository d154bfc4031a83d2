#pragma once

#include <map>

#include "core/model_backend.hpp"
#include "load/checkpoint.hpp"
#include "load/quantization.hpp"

namespace foveal {

/// Finds and checks a checkpoint's tensors. It reads only the small ones: matrices stay in the
/// file.
class Loader {
 public:
  /// What quantizing may do to a matrix.
  enum class Precision { kUsual, kHigh, kLogits, kExact };

  /// `quantize` is Q8_0, Q4_K or int8.
  Loader(const Checkpoint& checkpoint, std::optional<Format> quantize);

  bool has(const std::string& name) const { return tensors_.contains(name); }
  bool is_gguf() const { return checkpoint_.metadata.has_value(); }
  /// It then counts as used.
  const StoredTensor& find(const std::string& name);
  /// Replaces these parts of every name, in turn. One that begins with ^ must begin the name.
  void rename(const Renames& parts);
  /// Puts another tensor in its place. If `bytes` are given, they become that tensor's.
  void replace(const std::string& name, StoredTensor tensor, std::vector<std::byte> bytes = {});
  /// Whether both are there, and hold the same bytes.
  bool are_same(const std::string& name, const std::string& other) const;
  /// The model has no use for the tensors whose names begin so.
  void skip(const std::string& prefix);
  /// Those that were neither asked for nor skipped, by their names here.
  std::vector<std::pair<std::string_view, const StoredTensor*>> unused() const;

  /// They count among the model's parameters unless told not to.
  std::vector<float> floats(const std::string& name, const std::vector<int64_t>& shape,
                            bool counted = true);
  /// Of a tensor of 32 or 64 bits, which must lie within `allowed`.
  std::vector<int64_t> integers(const std::string& name, const std::vector<int64_t>& shape,
                                Range allowed);
  /// The last two axes of the tensor, at `index` of any before them, with its scales and adapter.
  StoredMatrix matrix(const std::string& name, const std::vector<int64_t>& shape,
                      int64_t index = 0);
  /// The last axis of a plain tensor, at `index` of any before it.
  Row row(const std::string& name, const std::vector<int64_t>& shape, int64_t index = 0);

  /// That a matrix is to be kept in.
  Format format_for(Format stored, int64_t inputs, Precision precision) const;
  /// Counts it among the model's parameters.
  Projection projection(const StoredMatrix& matrix, std::optional<Row> bias = {},
                        Precision precision = Precision::kUsual);
  /// `name`.weight and, if `biased`, `name`.bias. A vision tower's may have bounds too.
  Projection linear(const std::string& name, int64_t outputs, int64_t inputs, bool biased = false,
                    Precision precision = Precision::kUsual);

  struct Part {
    std::string name;
    int64_t outputs = 0;
    Precision precision = Precision::kUsual;
  };
  /// Each is `prefix` and its name, unless the file has them one after another as `fused`.
  std::vector<Projection> linears(const std::string& prefix, const std::vector<Part>& parts,
                                  const std::string& fused, int64_t inputs, bool biased);

  /// Parameters that were read in some other way.
  void count(int64_t parameters) { parameters_ += parameters; }
  int64_t parameters() const { return parameters_; }
  Format commonest_format() const;
  bool has_quantized() const { return has_quantized_; }

  bool wants_draft_head = false;
  bool wants_hidden_states = false;  // and no logits
  bool wants_vision_tower = false;   // which has neither an embedding nor a head

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail(ErrorCode::kBadFile, checkpoint_.source, ": ", parts...);
  }

 private:
  struct Entry {
    const StoredTensor* tensor;
    bool used = false;
    std::shared_ptr<const void> memory;  // of a tensor that is not the checkpoint's
  };

  static constexpr int64_t kMaxRank = 4096;

  Projection with_bounds(Projection projection, const std::string& module);
  LowRank low_rank(const std::string& module, int64_t rows, int64_t columns);

  const Checkpoint& checkpoint_;
  const Packing packing_;
  std::map<std::string, Entry> tensors_;
  std::optional<Format> quantize_;
  bool has_quantized_ = false;
  int64_t parameters_ = 0;
  std::map<Format, int64_t> parameters_by_format_;
};

}  // namespace foveal
