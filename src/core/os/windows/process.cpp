#include "core/os/process.hpp"

#include "core/os/windows/win32.hpp"

namespace foveal::os {

int64_t process_id() { return GetCurrentProcessId(); }

void on_fork_in_child(void (* /*handler*/)()) {}

}  // namespace foveal::os
