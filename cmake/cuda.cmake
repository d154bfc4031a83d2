# The CUDA kernels and the calls to the runtime. They are a library apart, so that tests can link a
# stand-in in their place. The runtime is linked statically, and looks for a driver at first use.

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)  # later devices compile the code for 90 at first use
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
find_package(CUDAToolkit 12.1 REQUIRED)  # for kernel arguments of over 4 KB

add_library(foveal_cuda STATIC
  src/backends/cuda/attention.cu src/backends/cuda/ops.cu src/backends/cuda/runtime.cpp)
target_include_directories(foveal_cuda PRIVATE include src)
target_link_libraries(foveal_cuda PRIVATE CUDA::cudart_static)
if(FOVEAL_TESTS)  # any warning, and any spilled register, is an error
  target_compile_options(foveal_cuda PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings;--ptxas-options=--warn-on-spills>")
endif()
