# Sets gpu_found if this machine has an NVIDIA GPU of compute capability 8 or more, and nvcc.
# FOVEAL_CUDA in the environment overrules that, and any earlier build: it is what pip passes on.

set(gpu_found OFF)
if(DEFINED ENV{FOVEAL_CUDA})
  set(FOVEAL_CUDA $ENV{FOVEAL_CUDA})
elseif(NOT DEFINED FOVEAL_CUDA AND NOT CMAKE_CROSSCOMPILING)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE capabilities ERROR_QUIET)
  if(capabilities MATCHES "(^|\n)([89]|[1-9][0-9])\\.[0-9]")
    include(CheckLanguage)
    check_language(CUDA)
    if(CMAKE_CUDA_COMPILER)
      set(gpu_found ON)
    else()
      message(WARNING "There is a GPU but no nvcc, so foveal is built without CUDA.")
    endif()
  endif()
endif()
