#pragma once

#include "foveal/error.hpp"
#include "foveal/foveal.h"

namespace foveal::c {

/// Keeps the message for foveal_last_error().
FOVEAL_INTERNAL foveal_status record(foveal_status status, const std::exception& error) noexcept;

template <class Call>
foveal_status guarded(const Call& call) noexcept {
  try {
    call();
    return FOVEAL_OK;
  } catch (const Error& error) {
    return record(static_cast<foveal_status>(error.code()), error);
  } catch (const std::bad_alloc& error) {
    return record(FOVEAL_OUT_OF_MEMORY, error);
  } catch (const std::exception& error) {
    return record(FOVEAL_INTERNAL_ERROR, error);
  }
}

}  // namespace foveal::c
