#pragma once

#include <sstream>

#include "foveal/error.hpp"

namespace foveal {

/// Throws an Error whose message is `parts`, streamed one after another.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorCode code, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(code, message.str());
}

template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) [[unlikely]] {
    fail(ErrorCode::kInvalidArgument, parts...);
  }
}

}  // namespace foveal
