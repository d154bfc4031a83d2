cmake_minimum_required(VERSION 3.24)
project(foveal VERSION 0.1.0 LANGUAGES CXX)

option(FOVEAL_ENGINE "Build the inference engine, which needs nlohmann-json" ON)
option(FOVEAL_TESTS "Build the C++ tests, which need GoogleTest" OFF)
option(FOVEAL_PYTHON "Build the Python module, which needs nanobind" ${SKBUILD})

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

include(cmake/kernels.cmake)
find_package(Threads REQUIRED)

add_library(foveal_settings INTERFACE)
target_include_directories(foveal_settings INTERFACE include src)
target_compile_options(foveal_settings INTERFACE -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(foveal_settings INTERFACE Threads::Threads)

add_library(foveal_attention_code STATIC
  src/attention/append.cpp
  src/attention/cache_layout.cpp
  src/attention/checks.cpp
  src/attention/dense.cpp
  src/attention/ops.cpp
  src/attention/options.cpp
  src/attention/overlap.cpp
  src/attention/plan.cpp
  src/attention/planner.cpp
  src/attention/run.cpp
  src/backends/cpu/attention_backend.cpp
  src/backends/cpu/runtime.cpp
  src/backends/cpu/thread_pool.cpp
  src/core/interrupt.cpp
  src/core/os/machine.cpp
  src/core/os/mapping.cpp
  src/core/tensor.cpp)
target_link_libraries(foveal_attention_code PUBLIC foveal_settings)
set_source_files_properties(src/backends/cpu/runtime.cpp PROPERTIES
  COMPILE_DEFINITIONS FOVEAL_VERSION="${PROJECT_VERSION}")
foveal_add_kernels(foveal_attention_code
  src/backends/cpu/attention/loop.cpp
  src/backends/cpu/attention/row_ops.cpp)

add_library(foveal_code INTERFACE)
target_link_libraries(foveal_code INTERFACE "$<LINK_LIBRARY:WHOLE_ARCHIVE,foveal_attention_code>")
if(FOVEAL_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
