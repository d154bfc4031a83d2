# The CUDA kernels and the calls to the runtime. They are a library apart, so that tests can link a
# stand-in in their place. The runtime is linked statically, and looks for a driver at first use.

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(usual_architectures ON)
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
find_package(CUDAToolkit ${FOVEAL_LEAST_CUDA} REQUIRED)
if(usual_architectures)
  # A device runs the code for its own major version. Any other compiles that for 90 at first use.
  set(architectures 80-real 90)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND architectures 100-real 120-real)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${architectures} CACHE STRING "CUDA architectures" FORCE)
endif()

set(FOVEAL_CUDA_KERNELS attention.cu delta.cu indexer.cu ops.cu prefill.cu
  model/gemm.cu model/gemv.cu model/quantized_gemm.cu model/routing.cu model/rows.cu model/sampling.cu)
list(TRANSFORM FOVEAL_CUDA_KERNELS PREPEND ${PROJECT_SOURCE_DIR}/src/backends/cuda/)
add_library(foveal_cuda STATIC
  ${FOVEAL_CUDA_KERNELS} src/backends/cuda/model/dense.cpp src/backends/cuda/runtime.cpp)
set_source_files_properties(src/backends/cuda/model/dense.cpp PROPERTIES
  COMPILE_DEFINITIONS FOVEAL_CUDA_LIBRARIES="${CUDAToolkit_LIBRARY_DIR}")
set_target_properties(foveal_cuda PROPERTIES UNITY_BUILD OFF)  # its files compile best side by side
target_include_directories(foveal_cuda PRIVATE include src)
target_link_libraries(foveal_cuda PRIVATE CUDA::cudart_static)
if(FOVEAL_TESTS)  # any warning, and any spilled register, is an error
  set(cubins ${PROJECT_BINARY_DIR}/cubins)  # for tools/count_cuda.py
  file(MAKE_DIRECTORY ${cubins})
  target_compile_options(foveal_cuda PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--keep;--keep-dir=${cubins}>"
    "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings;--ptxas-options=--warn-on-spills>")
endif()
