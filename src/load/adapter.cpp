#include "load/adapter.hpp"

#include <cmath>
#include <nlohmann/json.hpp>
#include <regex>

#include "core/path.hpp"

namespace foveal {
namespace {

bool remove_suffix(std::string& text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return false;
  text.resize(text.size() - suffix.size());
  return true;
}

double rank_of(const StoredTensor& second) {
  return static_cast<double>(second.shape.empty() ? 1 : std::max<int64_t>(second.shape.back(), 1));
}

/// An adapter changes only one of two tied matrices, so each gets tensors of its own.
void add_tensors(Checkpoint& model, StoredTensors adapter, const std::string& embedding,
                 const std::string& head) {
  const bool unties = std::ranges::any_of(adapter, [&](const auto& item) {
    return item.first.starts_with(embedding) || item.first.starts_with(head);
  });
  if (unties && !model.tensors.contains(head + "weight")) {
    for (const auto& [name, tensor] : StoredTensors(model.tensors)) {
      if (name.starts_with(embedding)) model.tensors[head + name.substr(embedding.size())] = tensor;
    }
  }
  for (auto& [name, tensor] : adapter) {
    tensor.of_adapter = true;
    model.tensors.insert_or_assign(name, std::move(tensor));
  }
}

void check_peft_config(const Config& config) {
  if (const std::string type = config.text("peft_type"); type != "LORA") {
    config.refuse("peft_type is '", type, "', but foveal runs only LORA");
  }
  for (const char* key : {"use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens",
                          "layer_replication", "target_parameters", "arrow_config"}) {
    const nlohmann::json* value = config.find(key);
    if (value != nullptr && *value != false && !value->empty()) {
      config.refuse(key, " is not supported; merge the adapter into its model with PEFT");
    }
  }
  // These move part of the model's own weights into the adapter.
  const std::string start =
      config.is_text("init_lora_weights") ? config.text("init_lora_weights") : "";
  if (start.starts_with("pissa") || start == "olora" || start == "corda") {
    config.refuse("init_lora_weights is '", start,
                  "', so PEFT must first convert it to plain LoRA");
  }
}

double alpha_of(const Config& config, const std::string& module) {
  const Config patterns = config.has("alpha_pattern") ? config.object("alpha_pattern") : config;
  for (const std::string& key :
       config.has("alpha_pattern") ? patterns.keys() : std::vector<std::string>{}) {
    if (key.size() > kMaxTensorName)
      patterns.refuse("has a pattern of over ", kMaxTensorName, " bytes");
    try {
      if (std::regex_match(module, std::regex("(.*\\.)?(" + key + ")")))
        return patterns.number(key);
    } catch (const std::regex_error&) {
      patterns.refuse("'", key, "' is not a regular expression that foveal reads");
    }
  }
  return config.number("lora_alpha", 8);
}

/// As llama.cpp's converter does to Llama's queries and keys: the halves of each head take turns.
void interleave_rows(Checkpoint& model, StoredTensor& tensor) {
  const int64_t size = model.config.integer("head_dim", 2, INT32_MAX);
  const int64_t rows = tensor.shape.empty() ? 0 : tensor.shape[0];
  if (rows <= 0 || rows % size != 0 || size % 2 != 0 || tensor.bytes.empty())
    return;  // refused later
  const int64_t row_bytes = std::ssize(tensor.bytes) / rows;
  std::vector<std::byte>& copy = model.rewritten.emplace_back(tensor.bytes.size());
  for (int64_t row = 0; row < rows && row_bytes > 0; ++row) {
    const int64_t from = round_down(row, size) + row % 2 * size / 2 + row % size / 2;
    std::copy_n(&tensor.bytes[from * row_bytes], row_bytes, copy.data() + row * row_bytes);
  }
  tensor.bytes = copy;
}

/// Does to a tensor from PEFT what was done to those of a GGUF model.
void convert_for_gguf(Checkpoint& model, const std::string& name, StoredTensor& tensor) {
  const auto holds = [&](std::string_view part) { return name.find(part) != name.npos; };
  const Config& config = model.config;
  if (config.flag("head_rows_interleaved", false) && (holds(".q_proj.") || holds(".k_proj.")) &&
      !name.ends_with(".lora_a")) {
    interleave_rows(model, tensor);
  }
  if ((config.flag("norms_shifted", false) && holds("norm")) ||
      (config.flag("value_heads_tiled", false) && holds("linear_attn"))) {
    tensor.refuse("is stored otherwise in GGUF; convert the adapter with llama.cpp");
  }
}

}  // namespace

void add_gguf_adapter(Checkpoint& model, const std::filesystem::path& file) {
  Checkpoint adapter = Checkpoint::open(file);
  const Config& metadata = adapter.config;
  if (metadata.text("adapter.type", "") != "lora") metadata.refuse("is not a LoRA adapter");
  if (!model.metadata) metadata.refuse("is an adapter in GGUF, so its model must be in GGUF too");
  if (metadata.has("adapter.alora.invocation_tokens")) metadata.refuse("aLoRA is not supported");
  const std::string own = metadata.text("general.architecture");
  if (const std::string other = model.metadata->text("general.architecture"); own != other) {
    metadata.refuse("is for the architecture '", own, "', but the model's is '", other, "'");
  }
  const double alpha = metadata.number("adapter.lora.alpha", 0);
  StoredTensors tensors;
  for (auto& [stored_name, tensor] : adapter.tensors) {
    std::string name = stored_name;
    if (remove_suffix(name, ".weight.lora_a")) {
      name += ".lora_a";
    } else if (remove_suffix(name, ".weight.lora_b")) {
      name += ".lora_b";
      if (alpha != 0) tensor.factor = static_cast<float>(alpha / rank_of(tensor));
    }
    tensors.emplace(name, std::move(tensor));
  }
  add_tensors(model, std::move(tensors), "token_embd.", "output.");
  std::ranges::move(adapter.files, std::back_inserter(model.files));
}

void add_peft_adapter(Checkpoint& model, const std::filesystem::path& folder) {
  const Config config(folder / "adapter_config.json");
  check_peft_config(config);
  const std::filesystem::path file = folder / "adapter_model.safetensors";
  StoredTensors stored, tensors;
  read_safetensors(model.files.emplace_back(map_weights(file)).bytes(), to_utf8(file), stored);
  for (auto& [stored_name, tensor] : stored) {
    constexpr std::string_view kWrapper = "base_model.model.";
    std::string name = stored_name.substr(stored_name.starts_with(kWrapper) ? kWrapper.size() : 0);
    if (remove_suffix(name, ".lora_A.weight")) {
      name += ".lora_a";
    } else if (remove_suffix(name, ".lora_embedding_A")) {
      name += ".lora_a_transposed";
    } else if (remove_suffix(name, ".lora_B.weight") || remove_suffix(name, ".lora_embedding_B")) {
      const double rank = rank_of(tensor);
      tensor.factor = static_cast<float>(
          alpha_of(config, name) / (config.flag("use_rslora", false) ? std::sqrt(rank) : rank));
      name += ".lora_b";
    } else if (const size_t at = name.find(".base_layer."); at != name.npos) {
      name.erase(at, std::string_view(".base_layer").size());
    }
    convert_for_gguf(model, name, tensor);
    tensors.emplace(text_model_name(name), std::move(tensor));
  }
  add_tensors(model, std::move(tensors), "model.embed_tokens.", "lm_head.");
}

}  // namespace foveal
