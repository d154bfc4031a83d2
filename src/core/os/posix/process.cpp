#include "core/os/process.hpp"

#include <pthread.h>
#include <unistd.h>

namespace foveal::os {

int64_t process_id() { return getpid(); }

void on_fork_in_child(void (*handler)()) { pthread_atfork(nullptr, nullptr, handler); }

}  // namespace foveal::os
