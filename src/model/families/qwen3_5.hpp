// What Qwen's later models take from Qwen3.5.
#pragma once

#include "model/builder.hpp"

namespace foveal::engine::qwen3_5 {

void add_moe(Builder& builder, int64_t layer, Gate gate);
bool has_shifted_norms(const Config& config, Loader& loader);
void translate(GgufTranslator& gguf);

}  // namespace foveal::engine::qwen3_5
