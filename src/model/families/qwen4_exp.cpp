// Qwen3.8-Flash-Next: Qwen3.5 with gated residual streams in place of its norms, embeddings of
// n-grams, and attention over the blocks of keys that an indexer chooses (QSA).
#include "model/blocks/gated_delta.hpp"
#include "model/blocks/hyper_connection.hpp"
#include "model/blocks/ngram_input.hpp"
#include "model/blocks/self_attention.hpp"
#include "model/families/qwen3_5.hpp"

namespace foveal::engine::qwen4_exp {
namespace {

void add_attention(Builder& builder, int64_t layer) {
  const Config& config = builder.config;
  const bool biased = config.flag("attention_bias", false);
  SelfAttention& block = builder.add(SelfAttention(
      builder, layer, builder.attention(),
      {.input_bias = biased, .output_bias = biased, .head_norms = true, .gated = true}));
  const int64_t heads = config.integer("indexer_n_heads", 1, 1024);
  const int64_t size = config.integer("indexer_head_dim", 1, kMaxHeadSize);
  const int64_t ratio = builder.size("indexer_compress_ratio");
  Indexer& indexer = block.indexer.emplace(builder, heads, size, block.spec.rope, ratio);
  block.spec.in_rows = true;
  block.spec.listed =
      round_down(config.integer("indexer_budget", ratio, kMostListed), ratio) + ratio - 1;

  const std::string prefix = Builder::name(layer, "self_attn.indexer.");
  const std::vector<Projection> parts = builder.loader.linears(
      prefix, {{"q_proj", heads * size}, {"k_proj", size, Loader::Precision::kHigh}},
      prefix + "index_qk_proj", builder.width, false);
  indexer.queries = parts[0];
  indexer.query_norm = builder.norm(prefix + "q_layernorm", size);
  indexer.keys.inputs = parts[1];
  indexer.keys.norm = builder.norm(prefix + "k_layernorm", size);
}

ModelSpec build(const Config& given, Loader& loader) {
  Builder builder(given, loader, R"({
      "head_dim": 256, "max_position_embeddings": 32768, "full_attention_interval": 4,
      "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
      "linear_num_key_heads": 16, "linear_num_value_heads": 32, "hc_count": 4, "hc_lowrank": 320,
      "ple_conv_kernel_size": 4, "ngram_size": 3, "heads_per_ngram": 8})",
                  qwen3_5::has_shifted_norms(given, loader) ? 0.0F : 1.0F);
  const Config& config = builder.config;
  const std::string output_gate = config.text("output_gate_type", "silu");
  if (config.text("hidden_act", "silu") != "silu" ||
      (output_gate != "silu" && output_gate != "sigmoid")) {
    config.refuse("hidden_act must be silu, and output_gate_type silu or sigmoid");
  }
  builder.model.streams = config.integer("hc_count", 2, StreamBalance::kMostStreams);
  const std::vector<int64_t> embedding = config.integers("ple_layer_ids");  // counted from 1
  for (int64_t layer = 0; layer < builder.layers; ++layer) {
    const auto connect = [&](std::string_view module) {
      builder.add(GatedResidual(builder, Builder::name(layer, module), builder.take_last()));
    };
    if (std::ranges::count(embedding, layer + 1) > 0) builder.add(NgramInput(builder, layer));
    if (builder.is_of_type(layer, "linear_attention",
                           (layer + 1) % builder.size("full_attention_interval") != 0)) {
      builder.add(GatedDelta(builder, layer)).output_gate =
          output_gate == "silu" ? NormGateAdd::kSilu : NormGateAdd::kSigmoid;
    } else {
      add_attention(builder, layer);
    }
    connect("attn_hyper_connection.");
    qwen3_5::add_moe(builder, layer, {Gate::kSilu});
    connect("mlp_hyper_connection.");
  }
  builder.model.collapse =
      std::make_unique<GatedResidual>(builder, "model.hyper_connection_mixer.", nullptr);
  return builder.finish();
}

/// A file has one table, so one layer that reads it.
void translate_ngrams(GgufTranslator& gguf) {
  const int64_t layer =
      std::min<int64_t>(gguf.metadata.integers(gguf.key("ple.layers"))[0], INT32_MAX);
  gguf.set("ple_layer_ids", layer + 1);
  gguf.set("ple_embed_dim", gguf.size("embedding_length_per_layer_input") *
                                std::ssize(gguf.metadata.integers(gguf.key("ple.head_offsets"))));
  gguf.copy({{"ple.ngram_size", "ngram_size"},
             {"ple.heads_per_ngram", "heads_per_ngram"},
             {"ple.conv_kernel", "ple_conv_kernel_size"},
             {"ple.eos_token_id", "eos_token_id"},
             {"ple.layer_multipliers", "layer_multipliers"},
             {"ple.head_offsets", "ngram_heads_offsets"},
             {"ple.head_vocab_sizes", "ngram_heads_vocab_sizes"}});
  gguf.rename("", Builder::name(layer, "ple."),
              {{"per_layer_token_embd", "ple_embedding.ngram_embedding"}});
  gguf.rename("ple_", "ple.",
              {{"key", "key_proj"},
               {"value", "value_proj"},
               {"conv1d", "conv1d"},
               {"norm_key", "norm_key"},
               {"norm_query", "norm_query"},
               {"norm_conv", "norm_conv"}});
}

void translate(GgufTranslator& gguf) {
  qwen3_5::translate(gguf);
  if (!gguf.metadata.integers(gguf.key("ple.layers")).empty()) translate_ngrams(gguf);
  int64_t ratio = 0;  // which the other layers have
  for (const int64_t each : gguf.metadata.integers(gguf.key("attention.compress_ratios")))
    ratio = std::max(ratio, each);
  gguf.set("indexer_compress_ratio", ratio);
  gguf.set("output_gate_type", "sigmoid");
  gguf.copy({{"attention.indexer.head_count", "indexer_n_heads"},
             {"attention.indexer.key_length", "indexer_head_dim"},
             {"attention.indexer.top_k", "indexer_budget"},
             {"hyper_connection.count", "hc_count"},
             {"hyper_connection.low_rank", "hc_lowrank"}});
  gguf.rename("indexer.", "self_attn.indexer.",
              {{"q_proj", "q_proj"},
               {"k_proj", "k_proj"},
               {"q_norm", "q_layernorm"},
               {"k_norm", "k_layernorm"}});
  const Renames of_residual{{"norm", "hc_norm"},
                            {"down", "input_mix_weight_down"},
                            {"up", "input_mix_weight_up"},
                            {"inject", "block_inject_weight"},
                            {"down_inject", "down_inject"}};
  gguf.rename("hc_attn_", "attn_hyper_connection.", of_residual);
  gguf.rename("hc_ffn_", "mlp_hyper_connection.", of_residual);
  gguf.rename("output_hc_", "model.hyper_connection_mixer.", of_residual);
}

const RegisteredFamily kFamily({{"qwen4_exp"}, build, {{"qwen4exp", "qwen4_exp_text"}}, translate});

}  // namespace
}  // namespace foveal::engine::qwen4_exp
