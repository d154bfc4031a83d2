# Static code, which the shared libraries, the Python module and the tests each link whole.

set(os_sources core/os/${FOVEAL_OS}/*.cpp)
if(UNIX)
  list(APPEND os_sources core/os/posix/*.cpp)
endif()
file(GLOB os_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${os_sources})
set_property(SOURCE ${os_sources} PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)  # for the system's macros
file(GLOB attention_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
  attention/*.cpp core/*.cpp core/os/*.cpp)
add_library(foveal_attention_code STATIC
  ${attention_sources}
  ${os_sources}
  backends/cpu/affinity.cpp
  backends/cpu/attention/selector.cpp
  backends/cpu/attention_backend.cpp
  backends/cpu/processor.cpp
  backends/cpu/runtime.cpp
  backends/cpu/thread_pool.cpp)
target_link_libraries(foveal_attention_code PUBLIC foveal_settings ${CMAKE_DL_LIBS})
# These two depend on the options, which would otherwise recompile their whole batches.
set_property(SOURCE attention/devices.cpp engine/backends.cpp PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
if(FOVEAL_CUDA OR FOVEAL_WEBGPU)
  target_sources(foveal_attention_code PRIVATE backends/gpu/item_planner.cpp backends/gpu/strided.cpp)
endif()
if(FOVEAL_CUDA)
  target_sources(foveal_attention_code PRIVATE backends/cuda/backend.cpp backends/cuda/microbatch.cpp)
  set_source_files_properties(attention/devices.cpp PROPERTIES COMPILE_DEFINITIONS FOVEAL_WITH_CUDA)
endif()
if(FOVEAL_WEBGPU)
  foveal_embed_shaders(backends/webgpu/shaders ${CMAKE_CURRENT_BINARY_DIR}/shaders.cpp)
  target_sources(foveal_attention_code PRIVATE
    backends/webgpu/api.cpp
    backends/webgpu/attention.cpp
    backends/webgpu/backend.cpp
    backends/webgpu/copy.cpp
    backends/webgpu/delta.cpp
    backends/webgpu/gpu.cpp
    backends/webgpu/indexer.cpp
    backends/webgpu/launch.cpp
    backends/webgpu/pipelines.cpp
    backends/webgpu/queue.cpp
    backends/webgpu/states.cpp
    ${CMAKE_CURRENT_BINARY_DIR}/shaders.cpp)
  target_link_libraries(foveal_attention_code PUBLIC foveal_wgpu)
endif()
foveal_add_kernels(foveal_attention_code
  FLOAT32
    backends/cpu/attention/delta_chunk.cpp
    backends/cpu/attention/row_ops.cpp
  FLOAT
    backends/cpu/attention/kernels.cpp)

if(NOT FOVEAL_ENGINE)
  return()
endif()

file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
  engine/*.cpp formats/*.cpp kv_cache/*.cpp load/*.cpp model/*.cpp runtime/*.cpp)
add_library(foveal_engine_code STATIC
  backends/cpu/ceilings.cpp
  backends/cpu/gemm/gemm.cpp
  backends/cpu/gemm/packed_weights.cpp
  backends/cpu/model_backend.cpp
  backends/cpu/moe.cpp
  ${engine_sources})
target_link_libraries(foveal_engine_code PUBLIC foveal_settings)
# Their using-directives would make names ambiguous in the files after them.
set_property(SOURCE engine/encoder.cpp engine/engine.cpp PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
if(FOVEAL_CUDA OR FOVEAL_WEBGPU)
  target_sources(foveal_engine_code PRIVATE backends/gpu/weight_layout.cpp)
endif()
if(FOVEAL_CUDA)
  target_sources(foveal_engine_code PRIVATE
    backends/cuda/model/model_backend.cpp
    backends/cuda/model/moves.cpp
    backends/cuda/model/gemm.cpp
    backends/cuda/model/queue.cpp
    backends/cuda/model/weights.cpp)
  set_property(SOURCE engine/backends.cpp APPEND PROPERTY COMPILE_DEFINITIONS FOVEAL_WITH_CUDA)
endif()
if(FOVEAL_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI 3 REQUIRED COMPONENTS CXX)
  # A target of its own, so that turning it on recompiles nothing else.
  add_library(foveal_mpi STATIC backends/mpi/cluster.cpp)
  target_link_libraries(foveal_mpi PRIVATE foveal_settings MPI::MPI_CXX)
  target_link_libraries(foveal_engine_code PRIVATE foveal_mpi)
  set_property(SOURCE engine/backends.cpp APPEND PROPERTY COMPILE_DEFINITIONS FOVEAL_WITH_MPI)
endif()
if(FOVEAL_WEBGPU)
  target_sources(foveal_engine_code PRIVATE
    backends/webgpu/model/moe.cpp
    backends/webgpu/model/model_backend.cpp
    backends/webgpu/model/gemm.cpp
    backends/webgpu/model/weights.cpp)
  target_link_libraries(foveal_engine_code PUBLIC foveal_wgpu)
endif()
if(CMAKE_BUILD_TYPE MATCHES "Sanitize|Threads")  # optimizing takes far longer than it saves
  target_compile_options(foveal_engine_code PRIVATE -O0)
endif()
if(CMAKE_BUILD_TYPE STREQUAL "Sanitize")  # except in the readers that are fuzzed
  list(FILTER engine_sources INCLUDE REGEX "^load/")
  set_property(SOURCE ${engine_sources} APPEND PROPERTY COMPILE_OPTIONS -O1)
endif()
foveal_add_kernels(foveal_engine_code
  FLOAT32
    backends/cpu/ops/kernels.cpp
    backends/cpu/ops/logit_kernels.cpp
  FLOAT
    backends/cpu/kv_cache/float_pages.cpp
    backends/cpu/gemm/float_kernels.cpp
    backends/cpu/ops/ceilings.cpp
  BYTE
    backends/cpu/kv_cache/byte_pages.cpp
    backends/cpu/gemm/block_kernels.cpp
    backends/cpu/gemm/int8_kernels.cpp
    backends/cpu/gemm/int16_kernels.cpp
    backends/cpu/ops/byte_ceiling.cpp)

# Python's package holds only the headers, which serve any target.
foveal_find_python_package(json_package nlohmann_json)
if(json_package)
  target_include_directories(foveal_engine_code SYSTEM PUBLIC ${json_package}/include)
else()
  find_package(nlohmann_json 3.11 REQUIRED)
  target_link_libraries(foveal_engine_code PUBLIC nlohmann_json::nlohmann_json)
endif()
