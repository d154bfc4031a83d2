# For Windows on x86-64. Elsewhere than there, what it builds runs under Wine.
set(zig_target x86_64-windows-gnu)
include(${CMAKE_CURRENT_LIST_DIR}/zig.cmake)
string(APPEND CMAKE_CXX_FLAGS_INIT " -fomit-frame-pointer")
if(NOT CMAKE_HOST_WIN32)
  set(CMAKE_SYSTEM_NAME Windows)
  set(CMAKE_SYSTEM_PROCESSOR AMD64)
  set(CMAKE_CROSSCOMPILING_EMULATOR wine)
endif()
