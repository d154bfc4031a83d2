// llama.cpp keeps a vision tower in a GGUF file of its own, beside the language model.
#pragma once

#include "load/checkpoint.hpp"

namespace foveal {

/// Gives it the config that transformers would have saved, with its processor's as image_processor.
/// `types` are the projector types that can be run, with their model types.
void translate_mmproj(Checkpoint& checkpoint, const Renames& types);

/// For Loader::rename: the tower's layers get the names of a language model's.
extern const Renames kMmprojNames;

}  // namespace foveal
