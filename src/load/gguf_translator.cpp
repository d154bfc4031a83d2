#include "load/gguf_translator.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace foveal {
namespace {

using Json = nlohmann::json;

constexpr std::pair<std::string_view, std::string_view> kUsualNames[] = {
    {"token_embd", "model.embed_tokens"},
    {"output_norm", "model.norm"},
    {"output", "lm_head"},
    {"attn_norm", "input_layernorm"},
    {"ffn_norm", "post_attention_layernorm"},
    {"post_attention_norm", "post_attention_layernorm"},
    {"post_ffw_norm", "post_feedforward_layernorm"},
    {"attn_q", "self_attn.q_proj"},
    {"attn_k", "self_attn.k_proj"},
    {"attn_v", "self_attn.v_proj"},
    {"attn_qkv", "self_attn.qkv_proj"},
    {"attn_output", "self_attn.o_proj"},
    {"attn_q_norm", "self_attn.q_norm"},
    {"attn_k_norm", "self_attn.k_norm"},
    {"ffn_gate", "mlp.gate_proj"},
    {"ffn_up", "mlp.up_proj"},
    {"ffn_down", "mlp.down_proj"},
    {"ffn_gate_inp", "mlp.gate"},
    {"ffn_gate_exps", "mlp.experts.gate_proj"},
    {"ffn_up_exps", "mlp.experts.up_proj"},
    {"ffn_down_exps", "mlp.experts.down_proj"},
    {"nextn.eh_proj", "eh_proj"},
    {"nextn.enorm", "enorm"},
    {"nextn.hnorm", "hnorm"},
    {"nextn.shared_head_norm", "shared_head.norm"},
    {"nextn.shared_head_head", "shared_head.head"},
    {"nextn.embed_tokens", "embed_tokens"},
    {"ffn_gate_up_exps.scale", "mlp.experts.gate_up_proj.scale"},
    {"ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj"}};

/// Within objects, which are made as they are needed.
Json& at_path(Json& object, std::string_view path) {
  const size_t slash = path.find('/');
  Json& first = object[path.substr(0, slash)];
  return slash == path.npos ? first : at_path(first, path.substr(slash + 1));
}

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
                   {"suppress_tokens", metadata.integers("tokenizer.ggml.suppress_tokens")},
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

GgufTranslator::GgufTranslator(Checkpoint& checkpoint, std::string_view model_type)
    : metadata(checkpoint.config),
      checkpoint_(checkpoint),
      settings_(std::make_shared<Json>(Json{{"model_type", model_type}})),
      names_(std::begin(kUsualNames), std::end(kUsualNames)) {
  const auto embedding = checkpoint.tensors.find("token_embd.weight");
  if (embedding == checkpoint.tensors.end()) metadata.refuse("lacks the tensor token_embd.weight");
  const int64_t heads = size("attention.head_count");
  set("vocab_size", embedding->second.shape[0]);
  set("hidden_size", size("embedding_length"));
  set("num_hidden_layers", layers());
  set("num_attention_heads", heads);
  set("num_key_value_heads", size_in(0, "attention.head_count_kv", heads));
  set("head_dim", head_size());
  set("tie_word_embeddings", !checkpoint.tensors.contains("output.weight"));
  set("attention_bias", has_tensor("attn_output.bias"));
  set("attention_input_bias", has_tensor("attn_q.bias") || has_tensor("attn_qkv.bias"));
  set("mlp_bias", has_tensor("ffn_down.bias"));
  set("use_bidirectional_attention", !metadata.flag(key("attention.causal"), true));
  for (const char* none : {"sliding_window", "attn_logit_softcapping", "final_logit_softcapping"}) {
    set(none, nullptr);
  }
  if (const int64_t window = size("attention.sliding_window", 0)) set("sliding_window", window);
  copy({{"context_length", "max_position_embeddings"},
        {"pooling_type", "pooling_type"},
        {"feed_forward_length", "intermediate_size"},
        {"attention.layer_norm_rms_epsilon", "rms_norm_eps"},
        {"attention.sliding_window_pattern", "sliding_window_pattern"},
        {"attn_logit_softcapping", "attn_logit_softcapping"},
        {"final_logit_softcapping", "final_logit_softcapping"},
        {"nextn_predict_layers", "num_nextn_predict_layers"},
        {"expert_count", "num_local_experts"},
        {"expert_used_count", "num_experts_per_tok"},
        {"expert_feed_forward_length", "moe_intermediate_size"}});
  if (const Json pattern = settings_->value("sliding_window_pattern", Json()); pattern.is_array()) {
    for (const Json& slides : pattern) {
      add_layer_type(slides == true ? "sliding_attention" : "full_attention");
    }
  }
  add_rope();
}

void GgufTranslator::add_rope() {
  if (const int64_t turning = size("rope.dimension_count", head_size()); turning != head_size()) {
    // The half keeps the product from falling short when it is rounded down.
    set("partial_rotary_factor",
        (static_cast<double>(turning) + 0.5) / static_cast<double>(head_size()));
  }
  const bool scaled = has("rope.scaling.factor") || has("rope.scale_linear");
  const std::string scheme = metadata.text(key("rope.scaling.type"), scaled ? "linear" : "none");
  set("rope_scaling/rope_type", scheme == "none" ? "default" : scheme);
  copy({{"rope.freq_base", "rope_theta"},
        {"rope.freq_base_swa", "rope_local_base_freq"},
        {"rope.dimension_sections", "rope_scaling/mrope_section"},
        {"rope.scale_linear", "rope_scaling/factor"},
        {"rope.scaling.factor", "rope_scaling/factor"},
        {"rope.scaling.original_context_length", "rope_scaling/original_max_position_embeddings"},
        {"rope.scaling.attn_factor", "rope_scaling/longrope_magnitude"},
        {"rope.scaling.yarn_truncate", "rope_scaling/truncate"},
        {"rope.scaling.yarn_attn_factor", "rope_scaling/attention_factor"},
        {"rope.scaling.yarn_beta_fast", "rope_scaling/beta_fast"},
        {"rope.scaling.yarn_beta_slow", "rope_scaling/beta_slow"}});
  if (!has("rope.scaling.yarn_log_multiplier")) return;
  for (const char* path : {"rope_scaling/mscale", "rope_scaling/mscale_all_dim"}) {
    set(path, 10 * metadata.number(key("rope.scaling.yarn_log_multiplier")));
  }
}

int64_t GgufTranslator::size_in(size_t layer, std::string_view name,
                                std::optional<int64_t> fallback) const {
  const std::vector<int64_t> all = metadata.integers(key(name));
  return all.size() > 1 ? all[std::min(layer, all.size() - 1)] : size(name, fallback);
}

double GgufTranslator::number_in(size_t layer, std::string_view name) const {
  const Json* all = metadata.find(key(name));
  const bool is_listed =
      all != nullptr && all->is_array() && layer < all->size() && (*all)[layer].is_number();
  return is_listed ? (*all)[layer].get<double>() : metadata.number(key(name));
}

void GgufTranslator::rename(const std::string& from, const std::string& to, const Renames& names) {
  for (const auto& [theirs, ours] : names) {
    names_.emplace(names_.begin(), std::string(from).append(theirs), std::string(to).append(ours));
  }
}

bool GgufTranslator::has_tensor(std::string_view ending) const {
  return std::ranges::any_of(checkpoint_.tensors,
                             [&](const auto& item) { return item.first.ends_with(ending); });
}

void GgufTranslator::set(std::string_view path, const Value& value) {
  std::visit([&](const auto& held) { at_path(*settings_, path) = held; }, value);
}

void GgufTranslator::note_interleaved_heads() {
  set("rope_interleave", true);
  set("head_rows_interleaved", true);
}

void GgufTranslator::add_layer_type(std::string_view type) {
  (*settings_)["layer_types"].push_back(type);
}

void GgufTranslator::add_layers_with(const std::string& tensor, std::string_view type) {
  for (int64_t layer = layers(); layer-- > 0;) {
    if (has_tensor(layer, tensor)) continue;
    set("num_key_value_heads",
        size_in(layer, "attention.head_count_kv", size("attention.head_count")));
  }
  for (int64_t layer = 0; layer < layers(); ++layer) {
    add_layer_type(has_tensor(layer, tensor) ? type : "full_attention");
  }
}

void GgufTranslator::copy(const Renames& keys) {
  for (const auto& [from, to] : keys) {
    if (has(from)) at_path(*settings_, to) = *metadata.find(key(from));
  }
}

/// A name is [blk.N.]module[.ending]. One with no counterpart stays as it is.
std::string GgufTranslator::tensor_name(const std::string& name) const {
  const size_t begin = name.starts_with("blk.") ? name.find('.', 4) + 1 : 0;
  std::string layer = begin == 0 ? "" : "model.layers." + name.substr(4, begin - 4);
  for (const size_t end : {name.size(), std::max(name.rfind('.'), begin)}) {
    const auto found = std::ranges::find(names_, name.substr(begin, end - begin),
                                         &std::pair<std::string, std::string>::first);
    if (found != names_.end()) return layer.append(found->second).append(name, end);
  }
  return name;
}

void GgufTranslator::apply() {
  StoredTensors renamed;
  for (auto& [name, tensor] : checkpoint_.tensors) {
    const std::string own = tensor_name(name);
    if (renamed.contains(own)) tensor.refuse("is a second ", own);
    renamed.emplace(own, std::move(tensor));
  }
  checkpoint_.tensors = std::move(renamed);
  checkpoint_.config = config();
  checkpoint_.generation = {std::make_shared<Json>(generation_config(metadata)),
                            checkpoint_.source};
}

}  // namespace foveal
