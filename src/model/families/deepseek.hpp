// What the later DeepSeek models take from V3.
#pragma once

#include "model/blocks/mla.hpp"

namespace foveal::engine::deepseek {

/// The defaults of V3's routing, as the start of a JSON object.
inline constexpr std::string_view kThirdRouting =
    R"({"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": true,)";

/// add_attention(layer) adds the first block of each layer.
ModelSpec build_layers(Builder& builder, const std::function<void(int64_t)>& add_attention);

void translate_mla(GgufTranslator& gguf);
void translate_moe(GgufTranslator& gguf);

}  // namespace foveal::engine::deepseek
