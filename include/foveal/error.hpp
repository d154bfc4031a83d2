#pragma once

#include <stdexcept>
#include <string>

#include "foveal/export.h"

namespace foveal {

enum class ErrorCode {
  kInvalidArgument = 1,
  kUnsupportedType = 2,
  kOutOfMemory = 3,
  kUnavailable = 4,  // a device or an instruction set that this build or machine lacks
  kBadFile = 5,
  kInterrupted = 6,
};

/// What foveal throws, besides std::bad_alloc. Arguments are checked before any result is written.
class FOVEAL_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace foveal
