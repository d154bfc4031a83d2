# The same tests twice: on a GPU, which counts as skipped if there is none, and with the same
# kernels compiled for the host, against stand_in/.

set_source_files_properties(${FOVEAL_CUDA_KERNELS} PROPERTIES LANGUAGE CXX)
add_library(foveal_stand_in OBJECT ${FOVEAL_CUDA_KERNELS}
  stand_in/dense.cpp stand_in/fragments.cpp stand_in/runtime.cpp stand_in/threads.cpp)
set_target_properties(foveal_stand_in PROPERTIES UNITY_BUILD OFF)
target_include_directories(foveal_stand_in BEFORE PRIVATE stand_in)
target_include_directories(foveal_stand_in SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
# Fortified longjmp() refuses to change stacks.
target_compile_options(foveal_stand_in PRIVATE
  -O2 -fno-strict-aliasing -U_FORTIFY_SOURCE -Wno-unknown-pragmas)
target_link_libraries(foveal_stand_in PRIVATE foveal_settings)

target_sources(foveal_tests PRIVATE graph_test.cpp)
add_executable(foveal_stand_in_tests graph_test.cpp replay_test.cpp)
target_link_libraries(foveal_stand_in_tests PRIVATE foveal_attention_tests foveal_stand_in
  "$<LINK_LIBRARY:WHOLE_ARCHIVE,foveal_attention_code,foveal_engine_code>")

set(filter "${shared_tests}:Softcap*:Cuda*")
add_test(NAME cuda.gpu COMMAND foveal_tests --gtest_brief=1 --gtest_filter=${filter})
add_test(NAME cuda.stand_in COMMAND foveal_stand_in_tests --gtest_brief=1 --gtest_filter=${filter})
set_tests_properties(cuda.gpu cuda.stand_in PROPERTIES
  ENVIRONMENT FOVEAL_TEST_DEVICE=cuda SKIP_RETURN_CODE 77)

# The Python module on the stand-in, which `pytest -p stand_in` loads.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
include(${PROJECT_SOURCE_DIR}/bindings/python/CMakeLists.txt)
foveal_add_module(foveal_stand_in_module foveal_stand_in)
