#pragma once

#include "core/attention_backend.hpp"

namespace foveal::cpu {

AttentionBackend& attention_backend();

}  // namespace foveal::cpu
