#include "core/problem.hpp"
#include "model/architecture.hpp"
#include "model/mlp.hpp"
#include "model/rotary.hpp"
#include "model/self_attention.hpp"

namespace foveal {

Network build_llama(const Config& config, Loader& loader) {
  const auto size = [&](const std::string& key, std::optional<int64_t> fallback = {}) {
    return config.integer(key, 1, kMaxModelSize, fallback);
  };
  const int64_t vocabulary = size("vocab_size");
  const int64_t width = size("hidden_size");
  const int64_t inner = size("intermediate_size");
  const int64_t layers = size("num_hidden_layers");
  const int64_t heads = size("num_attention_heads");
  const int64_t kv_heads = size("num_key_value_heads", heads);
  const int64_t head_size = config.integer("head_dim", 1, kMaxHeadSize, width / heads);
  const double epsilon = config.positive("rms_norm_eps", 1e-6);
  const bool attention_bias = config.flag("attention_bias", false);
  const bool mlp_bias = config.flag("mlp_bias", false);
  if (heads % kv_heads != 0) {
    config.refuse("num_attention_heads is ", heads,
                  ", but must be a multiple of num_key_value_heads, ", kv_heads);
  }
  if (const std::string name = config.text("hidden_act", "silu"); name != "silu") {
    config.refuse("hidden_act is '", name, "', but only silu is supported");
  }
  const auto geometry = std::make_shared<Geometry>(Heads{heads, kv_heads, head_size},
                                                   rotary_frequencies(config, head_size));

  Network network;
  network.context = config.integer("max_position_embeddings", 1, INT32_MAX, 2048);
  network.embedding = loader.weights(width, {{"model.embed_tokens", vocabulary}});
  for (int64_t layer = 0; layer < layers; ++layer) {
    const std::string name = "model.layers." + std::to_string(layer) + ".";
    auto attention = std::make_unique<SelfAttention>();
    attention->geometry = geometry;
    attention->norm = loader.norm(name + "input_layernorm", width, epsilon);
    attention->query_key_value =
        loader.weights(width, {{name + "self_attn.q_proj", heads * head_size, attention_bias},
                               {name + "self_attn.k_proj", kv_heads * head_size, attention_bias},
                               {name + "self_attn.v_proj", kv_heads * head_size, attention_bias}});
    attention->output =
        loader.weights(heads * head_size, {{name + "self_attn.o_proj", width, attention_bias}});
    network.blocks.push_back(std::move(attention));

    auto mlp = std::make_unique<GatedMlp>();
    mlp->norm = loader.norm(name + "post_attention_layernorm", width, epsilon);
    mlp->gate_and_up = loader.weights(
        width, {{name + "mlp.gate_proj", inner, mlp_bias}, {name + "mlp.up_proj", inner, mlp_bias}},
        Fusion::kSiluGated);
    mlp->down = loader.weights(inner, {{name + "mlp.down_proj", width, mlp_bias}});
    network.blocks.push_back(std::move(mlp));
  }
  network.final_norm = loader.norm("model.norm", width, epsilon);
  network.head = config.flag("tie_word_embeddings", false)
                     ? network.embedding
                     : loader.weights(width, {{"lm_head", vocabulary}});
  return network;
}

}  // namespace foveal
