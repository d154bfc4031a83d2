# libFuzzer targets. They link only under the `sanitize` preset.
if(CMAKE_BUILD_TYPE STREQUAL "Sanitize")
  target_compile_options(foveal_engine_code PRIVATE -fsanitize=fuzzer-no-link)
endif()

foreach(reader gguf safetensors)
  add_executable(fuzz_${reader} EXCLUDE_FROM_ALL ${reader}.cpp)
  target_link_options(fuzz_${reader} PRIVATE -fsanitize=fuzzer)
  target_link_libraries(fuzz_${reader} PRIVATE
    "$<LINK_LIBRARY:WHOLE_ARCHIVE,foveal_attention_code,foveal_engine_code>")
endforeach()
