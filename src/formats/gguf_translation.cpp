// What llama.cpp's converter does to a model, undone. Where it changed the weights themselves,
// the config says so in keys of our own: rope_interleave, norms_shifted and value_heads_tiled.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "formats/gguf.hpp"
#include "formats/gguf_names.hpp"

namespace foveal {
namespace {

using Json = nlohmann::json;

class Translator {
 public:
  Translator(const Config& metadata, const StoredTensors& tensors)
      : metadata_(metadata), tensors_(tensors) {}

  Json config() {
    const auto type = look_up({{"llama", "llama"},
                               {"qwen2", "qwen2"},
                               {"qwen3", "qwen3"},
                               {"qwen3moe", "qwen3_moe"},
                               {"qwen35", "qwen3_5_text"},
                               {"qwen35moe", "qwen3_5_moe_text"},
                               {"gemma2", "gemma2"},
                               {"gemma3", "gemma3_text"},
                               {"gemma4", "gemma4_text"},
                               {"gpt-oss", "gpt_oss"},
                               {"deepseek2", "deepseek_v2"}},
                              architecture_);
    if (!type) {
      metadata_.refuse("the architecture '", architecture_,
                       "' is not supported; foveal runs llama, qwen2, qwen3, qwen3moe, qwen35,"
                       " qwen35moe, gemma2, gemma3, gemma4, gpt-oss and deepseek2");
    }
    config_["model_type"] = *type;
    add_common();
    add_rotary();
    if (architecture_ == "llama") add_llama();
    if (architecture_ == "qwen3moe") config_["norm_topk_prob"] = true;
    if (architecture_ == "gpt-oss")
      config_["intermediate_size"] = size("expert_feed_forward_length");
    if (architecture_.starts_with("gemma")) add_gemma();
    if (architecture_ == "gemma4") add_gemma4();
    if (architecture_.starts_with("qwen35")) add_qwen35();
    if (architecture_ == "deepseek2") add_deepseek();
    return config_;
  }

 private:
  std::string key(std::string_view name) const { return (architecture_ + ".").append(name); }
  bool has(std::string_view name) const { return metadata_.has(key(name)); }
  int64_t size(std::string_view name, std::optional<int64_t> fallback = {}) const {
    return metadata_.integer(key(name), 0, INT32_MAX, fallback);
  }
  /// Of a setting that may be a list, with an entry for each layer.
  int64_t size_in(size_t layer, std::string_view name, std::optional<int64_t> fallback = {}) const {
    const std::vector<int64_t> all = metadata_.integers(key(name));
    return all.size() > 1 ? all[std::min(layer, all.size() - 1)] : size(name, fallback);
  }
  bool has_tensor(std::string_view ending) const {
    return std::ranges::any_of(tensors_,
                               [&](const auto& item) { return item.first.ends_with(ending); });
  }
  void copy(Renames renames, Json& into) const {
    for (const auto& [from, to] : renames) {
      if (has(from)) into[to] = *metadata_.find(key(from));
    }
  }

  void add_common() {
    const auto embedding = tensors_.find("token_embd.weight");
    if (embedding == tensors_.end()) metadata_.refuse("lacks the tensor token_embd.weight");
    config_["vocab_size"] = embedding->second.shape[0];
    config_["hidden_size"] = size("embedding_length");
    config_["num_hidden_layers"] = size("block_count") - size("nextn_predict_layers", 0);
    config_["num_attention_heads"] = size("attention.head_count");
    config_["num_key_value_heads"] =
        size_in(0, "attention.head_count_kv", size("attention.head_count"));
    config_["head_dim"] =
        size("attention.key_length",
             size("embedding_length") / std::max<int64_t>(size("attention.head_count"), 1));
    config_["tie_word_embeddings"] = !tensors_.contains("output.weight");
    config_["attention_bias"] = has_tensor("attn_output.bias");
    config_["mlp_bias"] = has_tensor("ffn_down.bias");
    config_["sliding_window"] = nullptr;
    if (size("attention.sliding_window", 0) > 0) {
      config_["sliding_window"] = size("attention.sliding_window");
    }
    config_["use_bidirectional_attention"] = !metadata_.flag(key("attention.causal"), true);
    copy({{"context_length", "max_position_embeddings"},
          {"feed_forward_length", "intermediate_size"},
          {"attention.layer_norm_rms_epsilon", "rms_norm_eps"},
          {"expert_count", "num_local_experts"},
          {"expert_used_count", "num_experts_per_tok"},
          {"expert_feed_forward_length", "moe_intermediate_size"}},
         config_);
  }

  void add_rotary() {
    copy({{"rope.freq_base", "rope_theta"}, {"rope.freq_base_swa", "rope_local_base_freq"}},
         config_);
    const int64_t head_size = config_["head_dim"];
    if (architecture_ != "deepseek2" && size("rope.dimension_count", head_size) != head_size) {
      // The half keeps the product from falling short when it is rounded down.
      config_["partial_rotary_factor"] = (static_cast<double>(size("rope.dimension_count")) + 0.5) /
                                         static_cast<double>(head_size);
    }
    const bool scaled = has("rope.scaling.factor") || has("rope.scale_linear");
    const std::string scheme = metadata_.text(key("rope.scaling.type"), scaled ? "linear" : "none");
    Json& scaling = config_["rope_scaling"];
    scaling = {{"rope_type", scheme == "none" ? "default" : scheme},
               {"truncate", architecture_ != "gpt-oss"}};
    copy({{"rope.scale_linear", "factor"},
          {"rope.scaling.factor", "factor"},
          {"rope.scaling.original_context_length", "original_max_position_embeddings"},
          {"rope.scaling.yarn_truncate", "truncate"},
          {"rope.scaling.yarn_attn_factor", "attention_factor"},
          {"rope.scaling.yarn_beta_fast", "beta_fast"},
          {"rope.scaling.yarn_beta_slow", "beta_slow"}},
         scaling);
    if (has("rope.scaling.yarn_log_multiplier")) {
      scaling["mscale"] = scaling["mscale_all_dim"] =
          10 * metadata_.number(key("rope.scaling.yarn_log_multiplier"));
    }
  }

  void add_llama() {
    if (size("expert_count", 0) > 0) {
      metadata_.refuse("the architecture 'llama' with experts (Mixtral) is not supported");
    }
    if (!config_["sliding_window"].is_null()) config_["model_type"] = "mistral";
    config_["rope_interleave"] = true;
  }

  void add_gemma() {
    config_["norms_shifted"] = true;
    config_["attn_logit_softcapping"] = config_["final_logit_softcapping"] = nullptr;
    copy({{"attn_logit_softcapping", "attn_logit_softcapping"},
          {"final_logit_softcapping", "final_logit_softcapping"},
          {"attention.sliding_window_pattern", "sliding_window_pattern"}},
         config_);
    if (const Json pattern = config_.value("sliding_window_pattern", Json()); pattern.is_array()) {
      for (const Json& slides : pattern) {
        config_["layer_types"].push_back(slides == true ? "sliding_attention" : "full_attention");
      }
    }
    // The files omit this. Only the 27B models, known by their depth, depart from the head size.
    const bool largest = size("block_count") == (architecture_ == "gemma2" ? 46 : 62);
    config_["query_pre_attn_scalar"] =
        largest
            ? Json(size("embedding_length") / std::max<int64_t>(size("attention.head_count"), 1))
            : config_["head_dim"];
  }

  void add_gemma4() {
    const Json slides = config_.value("layer_types", Json::array());
    config_["head_dim"] = size("attention.key_length_swa");
    for (size_t layer = 0; layer < slides.size(); ++layer) {
      const bool full = slides[layer] == "full_attention";
      config_["per_layer_config"][std::to_string(layer)] = {
          {"head_dim", size(full ? "attention.key_length" : "attention.key_length_swa")},
          {"num_key_value_heads", size_in(layer, "attention.head_count_kv")}};
      const std::string prefix = "blk." + std::to_string(layer) + ".attn_";
      if (tensors_.contains(prefix + "k.weight") && !tensors_.contains(prefix + "v.weight")) {
        config_["attention_k_eq_v"] = true;
      }
    }
    const int64_t inner = size_in(0, "feed_forward_length");
    config_["intermediate_size"] = inner;
    config_["use_double_wide_mlp"] = size_in(SIZE_MAX, "feed_forward_length") > inner;
    config_["enable_moe_block"] = size("expert_count", 0) > 0;
    config_["rope_parameters"] = {
        {"full_attention", {{"rope_theta", metadata_.number(key("rope.freq_base"), 1e6)}}},
        {"sliding_attention", {{"rope_theta", metadata_.number(key("rope.freq_base_swa"), 1e4)}}}};
    copy({{"attention.shared_kv_layers", "num_kv_shared_layers"},
          {"embedding_length_per_layer_input", "hidden_size_per_layer_input"},
          {"expert_count", "num_experts"},
          {"expert_used_count", "top_k_experts"}},
         config_);
  }

  void add_qwen35() {
    config_["norms_shifted"] = config_["value_heads_tiled"] = true;
    config_.emplace("partial_rotary_factor", 1);
    config_["linear_value_head_dim"] =
        size("ssm.inner_size") / std::max<int64_t>(size("ssm.time_step_rank"), 1);
    copy({{"ssm.conv_kernel", "linear_conv_kernel_dim"},
          {"ssm.state_size", "linear_key_head_dim"},
          {"ssm.group_count", "linear_num_key_heads"},
          {"ssm.time_step_rank", "linear_num_value_heads"},
          {"expert_shared_feed_forward_length", "shared_expert_intermediate_size"}},
         config_);
    for (int64_t layer = 0; layer < std::min(size("block_count"), std::ssize(tensors_)); ++layer) {
      const bool linear = tensors_.contains("blk." + std::to_string(layer) + ".ssm_a");
      config_["layer_types"].push_back(linear ? "linear_attention" : "full_attention");
    }
  }

  void add_deepseek() {
    const int64_t rope_size = size("rope.dimension_count");
    const bool split = has("attention.key_length_mla");
    config_["qk_rope_head_dim"] = rope_size;
    config_["qk_nope_head_dim"] =
        size(split ? "attention.key_length_mla" : "attention.key_length") - rope_size;
    config_["v_head_dim"] = size(split ? "attention.value_length_mla" : "attention.value_length");
    config_["kv_lora_rank"] = size("attention.kv_lora_rank");
    config_["q_lora_rank"] = size("attention.q_lora_rank", 0);
    config_["n_routed_experts"] = size("expert_count", 0);
    config_["n_shared_experts"] = size("expert_shared_count", 0);
    config_["first_k_dense_replace"] = size("leading_dense_block_count", 0);
    copy({{"expert_weights_scale", "routed_scaling_factor"},
          {"expert_weights_norm", "norm_topk_prob"}},
         config_);

    const bool corrected = has_tensor("exp_probs_b.bias");
    const int64_t gating = size("expert_gating_func", corrected ? 2 : 1);
    config_["scoring_func"] = gating == 1   ? "softmax"
                              : gating == 2 ? "sigmoid"
                                            : std::to_string(gating);
    // Older files omit the groups. V2 and V3, known by their depth, keep 3 and 4 of 8.
    const int64_t layers = config_["num_hidden_layers"];
    const bool v2 = layers == 60 && size("expert_count", 0) == 160;
    const bool v3 = layers == 61 && size("expert_count", 0) == 256;
    config_["n_group"] = std::max<int64_t>(size("expert_group_count", v2 || v3 ? 8 : 1), 1);
    config_["topk_group"] = std::max<int64_t>(size("expert_group_used_count", v2   ? 3
                                                                              : v3 ? 4
                                                                                   : 1),
                                              1);
    config_["topk_method"] = corrected ? "noaux_tc" : "group_limited_greedy";
    if (corrected) config_["model_type"] = "deepseek_v3";
  }

  const Config& metadata_;
  const StoredTensors& tensors_;
  const std::string architecture_ = metadata_.text("general.architecture");
  Json config_;
};

/// The files keep one end token of a config's list, so the others are known by their text.
std::vector<int64_t> end_tokens(const Config& metadata) {
  constexpr std::string_view kEndings[] = {"<|endoftext|>", "<|end_of_text|>", "<|eot_id|>",
                                           "<|eom_id|>",    "<|im_end|>",      "<end_of_turn>",
                                           "<|return|>",    "<|call|>",        "<eos>",
                                           "<turn|>",       "<|tool_response>"};
  std::vector<int64_t> found;
  for (const std::string kind : {"eos", "eot", "eom"}) {
    for (const int64_t id : metadata.integers("tokenizer.ggml." + kind + "_token_id")) {
      found.push_back(id);
    }
  }
  const std::vector<std::string> tokens = metadata.texts("tokenizer.ggml.tokens");
  const std::vector<int64_t> types = metadata.integers("tokenizer.ggml.token_type");
  for (int64_t id = 0; id < std::min(std::ssize(tokens), std::ssize(types)); ++id) {
    constexpr int64_t kNormal = 1;
    if (types[id] != kNormal && std::ranges::count(kEndings, tokens[id]) > 0) found.push_back(id);
  }
  return found;
}

Json generation_config(const Config& metadata) {
  Json settings = {{"eos_token_id", end_tokens(metadata)},
                   {"do_sample", metadata.has("general.sampling.temp")}};
  for (const auto& [from, to] : Renames{{"temp", "temperature"},
                                        {"top_k", "top_k"},
                                        {"top_p", "top_p"},
                                        {"min_p", "min_p"},
                                        {"penalty_repeat", "repetition_penalty"}}) {
    if (const Json* value = metadata.find(std::string("general.sampling.").append(from))) {
      settings[to] = *value;
    }
  }
  return settings;
}

}  // namespace

Checkpoint translate_gguf(const std::string& source, const Config& metadata,
                          StoredTensors&& tensors) {
  Checkpoint checkpoint{source,
                        {std::make_shared<Json>(Translator(metadata, tensors).config()), source},
                        {std::make_shared<Json>(generation_config(metadata)), source},
                        metadata};
  const std::string architecture = metadata.text("general.architecture");
  for (auto& [name, tensor] : tensors) {
    if (name.ends_with("ssm_conv1d.weight") && tensor.shape.size() == 2) {
      tensor.shape.insert(tensor.shape.begin() + 1, 1);
    }
    checkpoint.tensors.emplace(tensor_name(name, architecture), std::move(tensor));
  }
  return checkpoint;
}

}  // namespace foveal
