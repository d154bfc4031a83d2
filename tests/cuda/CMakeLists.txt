# The conformance suite twice: on a GPU, which counts as skipped if there is none, and with the same
# kernels compiled for the host, against stand_in/.

set(kernels ${PROJECT_SOURCE_DIR}/src/backends/cuda/attention.cu ${PROJECT_SOURCE_DIR}/src/backends/cuda/ops.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
add_library(foveal_stand_in OBJECT
  ${kernels} stand_in/fragments.cpp stand_in/runtime.cpp stand_in/threads.cpp)
target_include_directories(foveal_stand_in BEFORE PRIVATE stand_in)
target_include_directories(foveal_stand_in SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
# Fortified longjmp() refuses to change stacks.
target_compile_options(foveal_stand_in PRIVATE -fno-strict-aliasing -U_FORTIFY_SOURCE -Wno-unknown-pragmas)
target_link_libraries(foveal_stand_in PRIVATE foveal_settings)

add_executable(foveal_stand_in_tests)
target_link_libraries(foveal_stand_in_tests PRIVATE
  foveal_attention_tests foveal_stand_in foveal_attention_code)

set(filter "${shared_tests}:Softcap*")
add_test(NAME cuda.gpu COMMAND foveal_tests --gtest_brief=1 --gtest_filter=${filter})
add_test(NAME cuda.stand_in COMMAND foveal_stand_in_tests --gtest_brief=1 --gtest_filter=${filter})
set_tests_properties(cuda.gpu cuda.stand_in PROPERTIES
  ENVIRONMENT FOVEAL_TEST_DEVICE=cuda SKIP_RETURN_CODE 77)
