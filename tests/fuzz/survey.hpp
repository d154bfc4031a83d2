#pragma once

#include "engine/runner.hpp"

namespace foveal {

/// Builds the model that `read` gives, without its weights. The only way to fail is a clear error.
template <class Read>
int survey_or_refuse(const Read& read) {
  try {
    const Survey survey(read(), {});
    return 0;
  } catch (const Error&) {
    return 0;
  }
}

}  // namespace foveal
