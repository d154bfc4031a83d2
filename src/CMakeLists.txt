# Static code, which the shared libraries, the Python module and the tests each link whole.

add_library(foveal_attention_code STATIC
  attention/append.cpp
  attention/cache_layout.cpp
  attention/checks.cpp
  attention/delta.cpp
  attention/dense.cpp
  attention/devices.cpp
  attention/ops.cpp
  attention/options.cpp
  attention/overlap.cpp
  attention/plan.cpp
  attention/planner.cpp
  attention/run.cpp
  backends/cpu/attention_backend.cpp
  backends/cpu/runtime.cpp
  backends/cpu/thread_pool.cpp
  core/interrupt.cpp
  core/os/machine.cpp
  core/os/mapping.cpp
  core/tensor.cpp)
target_link_libraries(foveal_attention_code PUBLIC foveal_settings)
if(FOVEAL_CUDA OR FOVEAL_WEBGPU)
  target_sources(foveal_attention_code PRIVATE backends/gpu/item_planner.cpp backends/gpu/strided.cpp)
endif()
if(FOVEAL_CUDA)
  target_sources(foveal_attention_code PRIVATE backends/cuda/backend.cpp backends/cuda/waves.cpp)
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
    backends/cpu/attention/loop.cpp)

if(NOT FOVEAL_ENGINE)
  return()
endif()

add_library(foveal_engine_code STATIC
  backends/cpu/cache/attention.cpp
  backends/cpu/ceilings.cpp
  backends/cpu/experts.cpp
  backends/cpu/matmul/packed_weights.cpp
  backends/cpu/matmul/products.cpp
  backends/cpu/model_backend.cpp
  engine/agreement.cpp
  engine/backends.cpp
  engine/defaults.cpp
  engine/engine.cpp
  engine/memory.cpp
  engine/pages.cpp
  engine/prefix_tree.cpp
  engine/relay.cpp
  engine/runner.cpp
  engine/sampler.cpp
  engine/scheduler.cpp
  formats/checkpoint.cpp
  formats/config.cpp
  formats/gguf.cpp
  formats/gguf_names.cpp
  formats/gguf_translation.cpp
  formats/safetensors.cpp
  model/architecture.cpp
  model/blocks/gated_delta.cpp
  model/blocks/latent_attention.cpp
  model/builder.cpp
  model/division.cpp
  model/families/deepseek.cpp
  model/families/gemma.cpp
  model/families/gemma4.cpp
  model/families/gpt_oss.cpp
  model/families/llama.cpp
  model/families/qwen.cpp
  model/families/qwen3_5.cpp
  model/forward.cpp
  model/geometry.cpp
  model/loader.cpp
  model/model.cpp
  model/placer.cpp
  model/rotary.cpp)
target_link_libraries(foveal_engine_code PUBLIC foveal_settings)
if(FOVEAL_CUDA OR FOVEAL_WEBGPU)
  target_sources(foveal_engine_code PRIVATE backends/gpu/weight_layout.cpp)
endif()
if(FOVEAL_CUDA)
  target_sources(foveal_engine_code PRIVATE
    backends/cuda/model/model_backend.cpp
    backends/cuda/model/moves.cpp
    backends/cuda/model/products.cpp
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
    backends/webgpu/model/experts.cpp
    backends/webgpu/model/model_backend.cpp
    backends/webgpu/model/products.cpp
    backends/webgpu/model/weights.cpp)
  target_link_libraries(foveal_engine_code PUBLIC foveal_wgpu)
endif()
if(CMAKE_BUILD_TYPE STREQUAL "Sanitize")
  # Optimizing takes far longer than it saves, except in the readers that are fuzzed.
  get_target_property(unoptimized foveal_engine_code SOURCES)
  list(FILTER unoptimized EXCLUDE REGEX "^formats/")
  set_property(SOURCE ${unoptimized} APPEND PROPERTY COMPILE_OPTIONS -O0)
endif()
foveal_add_kernels(foveal_engine_code
  FLOAT32
    backends/cpu/ops/kernels.cpp
  FLOAT
    backends/cpu/cache/float_pages.cpp
    backends/cpu/matmul/float_kernels.cpp
    backends/cpu/ops/ceilings.cpp
  BYTE
    backends/cpu/cache/byte_pages.cpp
    backends/cpu/matmul/block_kernels.cpp
    backends/cpu/ops/byte_ceiling.cpp)

if(SKBUILD)
  # The Python package holds only the headers.
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import nlohmann_json; print(*nlohmann_json.__path__, end='')"
    OUTPUT_VARIABLE json_package COMMAND_ERROR_IS_FATAL ANY)
  target_include_directories(foveal_engine_code SYSTEM PUBLIC ${json_package}/include)
else()
  find_package(nlohmann_json 3.11 REQUIRED)
  target_link_libraries(foveal_engine_code PUBLIC nlohmann_json::nlohmann_json)
endif()
