#pragma once

#include "engine/loading.hpp"
#include "model/family.hpp"

namespace foveal {

/// Builds the model that `read` gives, without its weights. The only way to fail is a clear error.
template <class Read>
int dry_run_or_refuse(const Read& read) {
  try {
    const engine::DryRun dry(engine::in_transformers_terms(read()), {});
    return 0;
  } catch (const Error&) {
    return 0;
  }
}

}  // namespace foveal
