// LoRA adapters. Their matrices join the checkpoint's tensors as `module`.lora_a [rank, inputs] and
// `module`.lora_b [outputs, rank], whose factor is the adapter's scale. An embedding's first is
// `module`.lora_a [tokens, rank], or else `module`.lora_a_transposed.
#pragma once

#include "load/checkpoint.hpp"

namespace foveal {

/// Both must be in GGUF's terms.
void add_gguf_adapter(Checkpoint& model, const std::filesystem::path& file);

/// The model must be in transformers' terms. Whole tensors of the adapter replace its own.
void add_peft_adapter(Checkpoint& model, const std::filesystem::path& folder);

}  // namespace foveal
