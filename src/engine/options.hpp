// Engine options by name. Python, the commands, C and the ranks all go through the one table in
// options.cpp, so a new option is a field of EngineOptions, a row there, and an argument of LLM.
#pragma once

#include "foveal/engine.hpp"

namespace foveal::engine {

/// An empty text gives an optional one no value.
void set_option(EngineOptions& options, std::string_view name, std::string_view text);

enum class DraftKind { kAuto, kNgram, kMtp, kNone, kModel };
DraftKind draft_kind(const EngineOptions& options);

bool uses_gpu(const EngineOptions& options);
void check_options(const EngineOptions& options);

/// The names and texts of those that all ranks must have alike.
std::vector<std::pair<std::string_view, std::string>> common_options(const EngineOptions& options);

}  // namespace foveal::engine
