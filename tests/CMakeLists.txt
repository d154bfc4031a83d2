if(NOT FOVEAL_ENGINE)
  message(FATAL_ERROR "FOVEAL_TESTS needs FOVEAL_ENGINE")
endif()

if(CMAKE_CROSSCOMPILING)
  set(FOVEAL_GOOGLETEST_SOURCE /usr/src/googletest CACHE PATH "GoogleTest's source, for cross builds")
  set(BUILD_GMOCK OFF)
  set(INSTALL_GTEST OFF)
  add_subdirectory(${FOVEAL_GOOGLETEST_SOURCE} googletest EXCLUDE_FROM_ALL)
else()
  find_package(GTest REQUIRED)
endif()

# What every backend must pass.
add_library(foveal_attention_tests OBJECT
  attention/conformance_test.cpp
  attention/delta_test.cpp
  attention/edge_cases_test.cpp
  attention/ops_test.cpp
  attention/reference.cpp
  attention/scenario.cpp
  attention/sparse_test.cpp
  support/array.cpp
  support/main.cpp
  support/mirror.cpp)
target_include_directories(foveal_attention_tests PUBLIC .)
target_link_libraries(foveal_attention_tests PUBLIC GTest::gtest foveal_settings)
set(shared_tests "Seeds/Conformance*:*/EdgeCase*:Broadcast*:Merge*:Classify*:Append*:Delta*:Sparse*:DeviceCopy*")

add_executable(foveal_tests
  attention/planner_test.cpp
  backends/affinity_test.cpp
  backends/kv_cache_test.cpp
  backends/gemm_test.cpp
  backends/processor_test.cpp
  backends/thread_pool_test.cpp
  bindings/c_encoder_test.cpp
  bindings/c_engine_test.cpp
  bindings/c_test.cpp
  core/mapping_test.cpp
  engine/disk_cache_test.cpp
  engine/distribution_test.cpp
  engine/engine_test.cpp
  engine/executor_test.cpp
  engine/kv_cache_manager_test.cpp
  engine/scheduler_test.cpp
  engine/step_costs_test.cpp
  support/allocations.cpp
  ../bindings/c/encoder.cpp
  ../bindings/c/engine.cpp
  ../bindings/c/functions.cpp
  ../bindings/c/structs.cpp)
target_link_libraries(foveal_tests PRIVATE foveal_attention_tests
  "$<LINK_LIBRARY:WHOLE_ARCHIVE,foveal_attention_code,foveal_engine_code>")
if(NOT APPLE)
  target_sources(foveal_tests PRIVATE core/${FOVEAL_OS}_test.cpp)
endif()
# Inlined into the tests, its operator delete would look mismatched to GCC.
set_property(SOURCE support/allocations.cpp PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
set_property(SOURCE engine/disk_cache_test.cpp
  PROPERTY COMPILE_DEFINITIONS FOVEAL_TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}")

if(FOVEAL_CUDA)
  target_link_libraries(foveal_tests PRIVATE foveal_cuda)
  add_subdirectory(cuda)
endif()
add_subdirectory(fuzz)

option(FOVEAL_BRIEF_TESTS "Leave out the cases that an emulator takes minutes over" OFF)

# One suite, once for each instruction set. One that the processor lacks counts as skipped.
foreach(name IN LISTS FOVEAL_INSTRUCTION_SETS)
  set(filter "-*WebGpu*:Cuda*:DeviceCopy*")
  if(name IN_LIST BYTE_TARGETS AND NOT name IN_LIST FLOAT_TARGETS)  # only its integer kernels are new
    set(filter "*Blocks*:*KvCache*:Tiny*-*/float*:*/bfloat16*")
  elseif(FOVEAL_BRIEF_TESTS AND name MATCHES "bf16")  # only its bfloat16 kernels are
    string(APPEND filter ":Distribution*:*Blocks*:*/float*:*/int*:*/bfloat16_dense")
  elseif(FOVEAL_BRIEF_TESTS)
    string(APPEND filter ":Distribution.Draws*:*/*float16_dense:*/*_paged")
  endif()
  if(CMAKE_BUILD_TYPE STREQUAL "Threads")
    # The static runtime's operator new cannot be replaced, as support/allocations.cpp needs.
    execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-resource-dir
      OUTPUT_VARIABLE resources OUTPUT_STRIP_TRAILING_WHITESPACE)
    target_link_options(foveal_tests PRIVATE -shared-libsan LINKER:-rpath,${resources}/lib/linux)
    set(filter "ThreadPool*:Tiny*:DiskCache*:*SplitAmongThreads*:*Threads*")
  endif()
  add_test(NAME cpu.${name} COMMAND foveal_tests --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(cpu.${name} PROPERTIES ENVIRONMENT FOVEAL_ISA=${name} SKIP_RETURN_CODE 77)
endforeach()

# With all that the adapter has, and with the least that WebGPU promises. The promises of the same
# bits, of NaN and of offsets past 2^32 are the CPU's alone.
if(FOVEAL_WEBGPU)
  target_sources(foveal_tests PRIVATE backends/webgpu_test.cpp)
  set(filter "${shared_tests}:Softcap.Matches*:*WebGpu*")
  file(GLOB library ${wgpu_package}/resources/*wgpu_native*)
  foreach(limits full baseline)
    add_test(NAME webgpu.${limits} COMMAND foveal_tests --gtest_brief=1 --gtest_filter=${filter})
    set_tests_properties(webgpu.${limits} PROPERTIES
      ENVIRONMENT "FOVEAL_TEST_DEVICE=webgpu;FOVEAL_WEBGPU=${limits};FOVEAL_WGPU_LIBRARY=${library}"
      SKIP_RETURN_CODE 77)
  endforeach()
endif()

if(NOT CMAKE_CROSSCOMPILING AND CMAKE_BUILD_TYPE STREQUAL "Release")
  add_executable(write_tiny_model engine/write_tiny_model.cpp)
  target_include_directories(write_tiny_model PRIVATE .)
  target_link_libraries(write_tiny_model PRIVATE GTest::gtest foveal_engine_code)
  add_test(NAME package COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package.sh ${PROJECT_BINARY_DIR})
endif()
