# The Clang of Python's ziglang package, which brings the headers and runtimes of `zig_target`.

list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES FOVEAL_ZIG)
if(NOT FOVEAL_ZIG)
  include(${CMAKE_CURRENT_LIST_DIR}/../python_package.cmake)
  foveal_find_python_package(package ziglang)
  find_program(FOVEAL_ZIG zig PATHS ${package} NO_DEFAULT_PATH REQUIRED)
endif()

set(CMAKE_RC_COMPILER ${FOVEAL_ZIG})  # CMake wants one, though there are no resources
set(CMAKE_AR ${FOVEAL_ZIG} CACHE FILEPATH "")
set(CMAKE_C_COMPILER ${FOVEAL_ZIG} cc -target ${zig_target})
set(CMAKE_CXX_COMPILER ${FOVEAL_ZIG} c++ -target ${zig_target})
foreach(language C CXX)
  # Where Zig's defaults are not Clang's.
  set(CMAKE_${language}_FLAGS_INIT "-g0 -fno-sanitize=undefined")
  set(CMAKE_${language}_COMPILER_LAUNCHER "")  # it has a cache of its own
  set(CMAKE_${language}_CREATE_STATIC_LIBRARY
    "<CMAKE_COMMAND> -E rm -f <TARGET>" "<CMAKE_AR> ar qcs <TARGET> <OBJECTS>")
endforeach()
# CMake would ask the system's linker what Zig's can do.
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
set(CMAKE_LINKER_PUSHPOP_STATE_SUPPORTED OFF)
set(CMAKE_CXX_LINKER_PUSHPOP_STATE_SUPPORTED OFF)
