// What llama.cpp's converter does to a model, undone. Where it changed the weights themselves,
// the config says so in keys of our own: head_rows_interleaved, norms_shifted and
// value_heads_tiled. Two more, attention_input_bias and longrope_magnitude, go with tensors that a
// file may have.
#pragma once

#include <variant>

#include "load/checkpoint.hpp"

namespace foveal {

/// Starts with what all families share. Names of metadata leave out the architecture, and paths
/// into the config have a slash between keys.
class GgufTranslator {
 public:
  using Value = std::variant<std::nullptr_t, bool, int64_t, double, std::string>;

  GgufTranslator(Checkpoint& checkpoint, std::string_view model_type);

  std::string key(std::string_view name) const { return (architecture + ".").append(name); }
  bool has(std::string_view name) const { return metadata.has(key(name)); }
  int64_t size(std::string_view name, std::optional<int64_t> fallback = {}) const {
    return metadata.integer(key(name), 0, INT32_MAX, fallback);
  }
  /// Of a setting that may be a list, with an entry for each layer.
  int64_t size_in(size_t layer, std::string_view name, std::optional<int64_t> fallback = {}) const;
  double number_in(size_t layer, std::string_view name) const;
  double number(std::string_view name, double fallback) const {
    return metadata.number(key(name), fallback);
  }
  /// Each has some tensors, which bounds the work that a damaged count can cause.
  int64_t layers() const {
    return metadata.integer(key("block_count"), 0, std::ssize(checkpoint_.tensors)) -
           size("nextn_predict_layers", 0);
  }
  int64_t width_per_head() const {
    return size("embedding_length") / std::max<int64_t>(size("attention.head_count"), 1);
  }
  int64_t head_size() const { return size("attention.key_length", width_per_head()); }
  bool has_tensor(std::string_view ending) const;
  bool has_tensor(int64_t layer, const std::string& name) const {
    return checkpoint_.tensors.contains("blk." + std::to_string(layer) + "." + name);
  }

  /// As it is so far.
  Config config() const { return {settings_, checkpoint_.source}; }
  void set(std::string_view path, const Value& value);
  /// The converter made the halves of each query and key head take turns.
  void note_interleaved_heads();
  void add_layer_type(std::string_view type);
  /// Layers that have this tensor are of that type. The others attend, and tell the KV heads.
  void add_layers_with(const std::string& tensor, std::string_view type);
  /// Those of the metadata that are there.
  void copy(const Renames& keys);
  /// Of modules, which keep their endings, or of whole tensors. These go before the usual ones.
  void rename(const Renames& names) { rename("", "", names); }
  /// Likewise, with a prefix before each side.
  void rename(const std::string& from, const std::string& to, const Renames& names);

  /// Rewrites the checkpoint.
  void apply();

  const Config metadata;
  const std::string architecture = metadata.text("general.architecture");

 private:
  void add_rope();
  std::string tensor_name(const std::string& name) const;

  Checkpoint& checkpoint_;
  std::shared_ptr<nlohmann::json> settings_;
  std::vector<std::pair<std::string, std::string>> names_;
};

}  // namespace foveal
