// What Gemma 4 shares with its assistant.
#pragma once

#include "model/blocks/self_attention.hpp"

namespace foveal::engine::gemma4 {

extern const std::string_view kDefaults;

/// `owners` are the latest layers with a KV cache: with a window, and then full.
void add_layer(Builder& builder, int64_t layer, bool shares, int64_t input_size,
               std::array<const SelfAttention*, 2>& owners);

}  // namespace foveal::engine::gemma4
