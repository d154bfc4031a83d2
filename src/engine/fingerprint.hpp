// Digests of all that decides the bits of the KV cache, by which pages on disk are told apart.
#pragma once

#include "engine/loading.hpp"

namespace foveal::engine {

/// Of the config, the time when each file was written, and samples of each tensor. Reading them
/// whole would take longer than most prompts.
uint64_t digest_of(const Checkpoint& checkpoint);

/// Adds the settings, the processor and the release. It also runs a few tokens, whose bits show a
/// change of arithmetic or layout that nothing else names; so no page may be in use.
uint64_t fingerprint_of(LoadedModel& model, const EngineOptions& options);

}  // namespace foveal::engine
