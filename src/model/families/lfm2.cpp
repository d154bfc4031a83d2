// LFM2: most layers mix tokens with a short gated convolution, and a few with attention.
#include <nlohmann/json.hpp>

#include "model/blocks/mlp.hpp"
#include "model/blocks/self_attention.hpp"
#include "model/blocks/short_convolution.hpp"

namespace foveal::engine::lfm2 {
namespace {

int64_t inner_size(const Builder& builder) {
  const Config& config = builder.config;
  const int64_t given =
      builder.size(config.has("block_ff_dim") ? "block_ff_dim" : "intermediate_size");
  if (!config.flag("block_auto_adjust_ff_dim", true)) return given;
  const int64_t reduced = 2 * given / 3;
  if (!config.has("block_ffn_dim_multiplier")) return reduced;
  const double scaled = config.positive("block_ffn_dim_multiplier") * static_cast<double>(reduced);
  return round_up(static_cast<int64_t>(std::clamp<double>(scaled, 1, kMaxModelSize)),
                  builder.size("block_multiple_of", 256));
}

ModelSpec build(const Config& given, Loader& loader) {
  loader.rename({{"embedding_norm", "norm"},
                 {"operator_norm", "input_layernorm"},
                 {"ffn_norm", "post_attention_layernorm"},
                 {"q_layernorm", "q_norm"},
                 {"k_layernorm", "k_norm"},
                 {"self_attn.out_proj", "self_attn.o_proj"},
                 {"feed_forward.w1", "mlp.gate_proj"},
                 {"feed_forward.w2", "mlp.down_proj"},
                 {"feed_forward.w3", "mlp.up_proj"}});
  const nlohmann::json defaults = {{"rms_norm_eps", given.positive("norm_eps", 1e-5)},
                                   {"tie_word_embeddings", given.flag("tie_embedding", true)},
                                   {"rope_theta", 1e6},
                                   {"num_key_value_heads", 8},
                                   {"max_position_embeddings", 128000},
                                   {"conv_L_cache", 3},
                                   {"block_ffn_dim_multiplier", 1}};
  Builder builder(given, loader, defaults.dump());
  const AttentionSpec attention = builder.attention();
  const std::vector<int64_t> attending = builder.config.integers("full_attn_idxs");
  for (int64_t layer = 0; layer < builder.layers; ++layer) {
    const bool unlisted = !attending.empty() && std::ranges::count(attending, layer) == 0;
    if (builder.is_of_type(layer, "conv", unlisted)) {
      builder.add(ShortConvolution(builder, layer));
    } else {
      builder.add(SelfAttention(builder, layer, attention, {.head_norms = true}));
    }
    builder.add(GatedMlp(builder, layer, "mlp", inner_size(builder), {Gate::kSilu})).norm =
        builder.norm(layer, "post_attention_layernorm");
  }
  return builder.finish();
}

void translate(GgufTranslator& gguf) {
  gguf.set("block_auto_adjust_ff_dim", false);
  gguf.set("conv_bias", gguf.has_tensor("shortconv.conv.bias"));
  gguf.copy({{"shortconv.l_cache", "conv_L_cache"}});
  gguf.add_layers_with("shortconv.conv.weight", "conv");
  gguf.rename({{"token_embd_norm", "model.norm"},
               {"shortconv.conv", "conv.conv"},
               {"shortconv.in_proj", "conv.in_proj"},
               {"shortconv.out_proj", "conv.out_proj"}});
}

const RegisteredFamily kFamily({{"lfm2"}, build, {{"lfm2", "lfm2"}}, translate});

}  // namespace
}  // namespace foveal::engine::lfm2
