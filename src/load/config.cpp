#include "load/config.hpp"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/os/mapping.hpp"
#include "core/path.hpp"

namespace foveal {
namespace {

using Json = nlohmann::json;

/// JSON does not tell 64 from 64.0.
std::optional<int64_t> as_integer(const Json& value) {
  if (!value.is_number()) return std::nullopt;
  const auto number = value.get<double>();
  if (number != std::trunc(number) || std::abs(number) > 0x1p53) return std::nullopt;
  return static_cast<int64_t>(number);
}

/// Python writes a word that JSON lacks, as in Mamba's time_step_limit.
std::string with_finite_numbers(std::string text) {
  constexpr std::string_view kWord = "Infinity";
  for (size_t place = 0, quoted = 0; place < text.size(); ++place) {
    if (text[place] == '\\') {
      ++place;
    } else if (text[place] == '"') {
      quoted ^= 1;
    } else if (quoted == 0 && std::string_view(text).substr(place).starts_with(kWord)) {
      text.replace(place, kWord.size(), "1.79e308");
    }
  }
  return text;
}

Json parse_json(std::span<const std::byte> text, const std::string& source) {
  if (text.size() > Config::kMaxBytes) {
    fail(ErrorCode::kBadFile, source, ": has ", text.size(), " bytes of JSON; the limit is ",
         Config::kMaxBytes);
  }
  const std::string_view characters(reinterpret_cast<const char*>(text.data()), text.size());
  try {
    return Json::parse(with_finite_numbers(std::string(characters)));
  } catch (const Json::exception& error) {
    const std::string_view reason = error.what();  // after a tag in brackets
    fail(ErrorCode::kBadFile, source,
         ": is not valid UTF-8 JSON: ", reason.substr(reason.find(' ') + 1, 200));
  }
}

}  // namespace

Config::Config(const std::filesystem::path& path)
    : Config(os::Mapping::file(path).bytes(), to_utf8(path)) {}

Config::Config(std::span<const std::byte> text, std::string source)
    : object_(std::make_shared<Json>(parse_json(text, source))), source_(std::move(source)) {
  if (!object_->is_object()) refuse("holds a JSON ", object_->type_name(), ", but needs an object");
}

std::vector<Config> Config::list(const std::filesystem::path& path) {
  const std::string source = to_utf8(path);
  const auto all =
      std::make_shared<const Json>(parse_json(os::Mapping::file(path).bytes(), source));
  if (!all->is_array() || !std::ranges::all_of(*all, &Json::is_object)) {
    fail(ErrorCode::kBadFile, source, ": must hold a list of objects");
  }
  std::vector<Config> objects;
  for (const Json& each : *all)
    objects.emplace_back(std::shared_ptr<const Json>(all, &each), source);
  return objects;
}

Config Config::with_defaults(std::string_view defaults) const {
  Config filled = *this;
  filled.defaults_ = std::make_shared<Json>(Json::parse(defaults));
  return filled;
}

std::string Config::text_model_type() const {
  return of_text_model().text("model_type", text("model_type"));
}

std::string Config::dump() const {
  return object_->dump(-1, ' ', false, Json::error_handler_t::replace);
}

const Json* Config::find(const std::string& key) const {
  const Json& object = defaults_ && !object_->contains(key) ? *defaults_ : *object_;
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

void Config::refuse_value(const std::string& key, const std::string& needed) const {
  const Json* value = find(key);
  if (value == nullptr) refuse(key, " is missing");
  const std::string got = value->is_primitive()
                              ? Config({object_, value}, source_).dump().substr(0, 60)
                              : std::string("an ") + value->type_name();
  refuse(key, " is ", got, ", but must be ", needed);
}

bool Config::is_text(const std::string& key) const { return has(key) && find(key)->is_string(); }

std::vector<std::string> Config::keys() const {
  std::vector<std::string> names;
  for (const auto& item : object_->items()) names.push_back(item.key());
  return names;
}

Config Config::object(const std::string& key) const {
  const Json* value = find(key);
  if (value == nullptr || !value->is_object()) refuse_value(key, "an object");
  return {{object_->contains(key) ? object_ : defaults_, value}, source_ + ": " + key};
}

std::string Config::text(const std::string& key, std::optional<std::string> fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr || !value->is_string()) refuse_value(key, "a string");
  return value->get<std::string>();
}

bool Config::flag(const std::string& key, bool fallback) const {
  const Json* value = find(key);
  if (value == nullptr) return fallback;
  if (!value->is_boolean()) refuse_value(key, "true or false");
  return value->get<bool>();
}

double Config::number(const std::string& key, std::optional<double> fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr || !value->is_number() || !std::isfinite(value->get<double>())) {
    refuse_value(key, "a number");
  }
  return value->get<double>();
}

double Config::positive(const std::string& key, std::optional<double> fallback) const {
  const double value = number(key, fallback);
  if (value <= 0) refuse_value(key, "above 0");
  return value;
}

int64_t Config::integer(const std::string& key, int64_t least, int64_t most,
                        std::optional<int64_t> fallback) const {
  const Json* value = find(key);
  const std::optional<int64_t> number = value == nullptr ? fallback : as_integer(*value);
  if (!number || *number < least || *number > most) {
    refuse_value(key, "an integer from " + std::to_string(least) + " to " + std::to_string(most));
  }
  return *number;
}

std::vector<int64_t> Config::integers(const std::string& key) const {
  std::vector<int64_t> numbers;
  const Json* value = find(key);
  if (value == nullptr) return numbers;
  for (const Json& item : *value) {  // a single value iterates as itself
    const bool is_exact = item.is_number_unsigned() && item.get<uint64_t>() <= INT64_MAX;
    const std::optional<int64_t> number = is_exact ? item.get<int64_t>() : as_integer(item);
    if (!number) refuse_value(key, "an integer or a list of integers");
    numbers.push_back(*number);
  }
  return numbers;
}

std::vector<double> Config::positives(const std::string& key, size_t count) const {
  const Json* value = find(key);
  const auto is_positive = [](const Json& item) { return item.is_number() && item > 0; };
  if (value == nullptr || !value->is_array() || value->size() != count ||
      !std::ranges::all_of(*value, is_positive)) {
    refuse_value(key, "a list of " + std::to_string(count) + " numbers above 0");
  }
  return *value;
}

std::vector<bool> Config::flags(const std::string& key) const {
  const Json* list = find(key);
  if (list == nullptr || !list->is_array() || !std::ranges::all_of(*list, &Json::is_boolean)) {
    refuse_value(key, "a list of true and false");
  }
  return list->get<std::vector<bool>>();
}

std::vector<std::string> Config::texts(const std::string& key) const {
  std::vector<std::string> strings;
  const Json* value = find(key);
  if (value == nullptr) return strings;
  for (const Json& item : *value) {
    if (!item.is_string()) refuse_value(key, "a list of strings");
    strings.push_back(item.get<std::string>());
  }
  return strings;
}

}  // namespace foveal
