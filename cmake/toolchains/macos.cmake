# Cross-compiles for macOS on Arm.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_INSTALL_NAME_TOOL true)  # CMake wants a program, but runs it only to install
set(zig_target aarch64-macos.14.0)
include(${CMAKE_CURRENT_LIST_DIR}/zig.cmake)
# The SDK's <math.h> includes a part of <float.h>, after which Zig's libc++ skips the rest.
string(APPEND CMAKE_CXX_FLAGS_INIT " -D__need_float_float -D__need_infinity_nan -include float.h")
