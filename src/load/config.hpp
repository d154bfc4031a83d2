// JSON settings. Every error names the file and the key. A null counts as absent.
#pragma once

#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/error.hpp"

namespace foveal {

class Config {
 public:
  static constexpr size_t kMaxBytes = 100'000'000;

  explicit Config(const std::filesystem::path& path);
  /// `source` says where the text is from.
  Config(std::span<const std::byte> text, std::string source);

  Config(std::shared_ptr<const nlohmann::json> object, std::string source)
      : object_(std::move(object)), source_(std::move(source)) {}

  /// The objects of a file that holds a list.
  static std::vector<Config> list(const std::filesystem::path& path);

  /// With the values of a JSON object for the keys that this one does not even set to null.
  Config with_defaults(std::string_view defaults) const;
  /// Those of the text model, which one that also sees or hears keeps apart.
  Config of_text_model() const { return has("text_config") ? object("text_config") : *this; }
  std::string text_model_type() const;
  /// Bytes that are not UTF-8 are replaced.
  std::string dump() const;

  bool has(const std::string& key) const { return find(key) != nullptr; }
  bool is_text(const std::string& key) const;
  std::vector<std::string> keys() const;

  // With no fallback, the key is required.
  Config object(const std::string& key) const;
  std::string text(const std::string& key, std::optional<std::string> fallback = {}) const;
  bool flag(const std::string& key, bool fallback) const;
  double number(const std::string& key, std::optional<double> fallback = {}) const;
  double positive(const std::string& key, std::optional<double> fallback = {}) const;
  int64_t integer(const std::string& key, int64_t least, int64_t most,
                  std::optional<int64_t> fallback = {}) const;
  /// A list of integers, a single one, or none.
  std::vector<int64_t> integers(const std::string& key) const;
  /// A list of `count` numbers above 0.
  std::vector<double> positives(const std::string& key, size_t count) const;
  /// A list of true and false.
  std::vector<bool> flags(const std::string& key) const;
  /// A list of strings, or none.
  std::vector<std::string> texts(const std::string& key) const;
  /// Null if absent.
  const nlohmann::json* find(const std::string& key) const;

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail(ErrorCode::kBadFile, source_, ": ", parts...);
  }

 private:
  [[noreturn]] void refuse_value(const std::string& key, const std::string& needed) const;

  std::shared_ptr<const nlohmann::json> object_, defaults_;
  std::string source_;
};

}  // namespace foveal
