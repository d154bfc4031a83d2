# Static code, which the shared libraries, the Python module and the tests each link whole.

add_library(foveal_attention_code STATIC
  attention/append.cpp
  attention/cache_layout.cpp
  attention/checks.cpp
  attention/dense.cpp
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
foveal_add_kernels(foveal_attention_code
  backends/cpu/attention/loop.cpp
  backends/cpu/attention/row_ops.cpp)

if(NOT FOVEAL_ENGINE)
  return()
endif()

add_library(foveal_engine_code STATIC
  backends/cpu/ceilings.cpp
  backends/cpu/model_backend.cpp
  engine/defaults.cpp
  engine/engine.cpp
  engine/sampler.cpp
  engine/scheduler.cpp
  formats/config.cpp
  formats/safetensors.cpp
  model/architecture.cpp
  model/llama.cpp
  model/loader.cpp
  model/model.cpp
  model/rotary.cpp
  model/self_attention.cpp)
target_link_libraries(foveal_engine_code PUBLIC foveal_settings)
foveal_add_kernels(foveal_engine_code
  backends/cpu/matmul/kernels.cpp
  backends/cpu/ops/ceilings.cpp
  backends/cpu/ops/kernels.cpp)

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
