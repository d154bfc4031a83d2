# Sets gpu_found if this machine has an NVIDIA GPU of compute capability 8 or more, and a toolkit that
# can build for it. FOVEAL_CUDA in the environment overrules that, and any earlier build: it is what
# pip passes on.

set(FOVEAL_LEAST_CUDA 12.1)  # for kernel arguments of over 4 KB

# Sets `lack` to what stands in the way, if anything does.
function(foveal_check_toolkit)
  set(lack "" PARENT_SCOPE)
  find_program(nvcc NAMES ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc
    PATHS $ENV{CUDA_PATH}/bin NO_CACHE)
  if(NOT nvcc)
    set(lack "there is no nvcc" PARENT_SCOPE)
    return()
  endif()
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  string(REGEX MATCH "release ([0-9]+\\.[0-9]+)" release "${banner}")
  if(NOT release OR CMAKE_MATCH_1 VERSION_LESS FOVEAL_LEAST_CUDA)
    set(lack "${nvcc} is ${release}, where ${FOVEAL_LEAST_CUDA} or later is needed" PARENT_SCOPE)
    return()
  endif()
  # An nvcc refuses C++ compilers that are newer than itself, and some toolkits come without cuBLAS.
  set(probe ${CMAKE_CURRENT_BINARY_DIR}/CMakeFiles/toolkit.cu)
  file(WRITE ${probe} "#include <cublasLt.h>\n#include <cuda_fp8.h>\n#include <span>\n")
  if(CMAKE_CUDA_HOST_COMPILER OR DEFINED ENV{CUDAHOSTCXX})
    set(host -ccbin ${CMAKE_CUDA_HOST_COMPILER} $ENV{CUDAHOSTCXX})
    list(SUBLIST host 0 2 host)
  endif()
  execute_process(COMMAND ${nvcc} ${host} -std=c++20 -arch=sm_80 -c ${probe} -o ${probe}.o
    RESULT_VARIABLE status OUTPUT_VARIABLE messages ERROR_VARIABLE messages)
  if(NOT status EQUAL 0)
    set(lack "${nvcc} fails with: ${messages}" PARENT_SCOPE)
  endif()
endfunction()

set(gpu_found OFF)
if(DEFINED ENV{FOVEAL_CUDA})
  set(FOVEAL_CUDA $ENV{FOVEAL_CUDA})
elseif(NOT DEFINED FOVEAL_CUDA AND NOT CMAKE_CROSSCOMPILING AND NOT WIN32)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE capabilities ERROR_QUIET)
  if(capabilities MATCHES "(^|\n)([89]|[1-9][0-9])\\.[0-9]")
    foveal_check_toolkit()
    if(lack)
      message(WARNING "There is a GPU, but foveal is built without CUDA, since ${lack}")
    else()
      set(gpu_found ON)
    endif()
  endif()
endif()
