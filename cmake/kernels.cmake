# Compiles CPU kernels once for each target of src/backends/cpu/target.hpp.

# From worst to best. FLOAT targets multiply float32 or bfloat16, and some BYTE targets do too.
set(FLOAT32_TARGETS portable)
set(FLOAT_TARGETS portable)
set(BYTE_TARGETS portable)
set(ALL_TARGETS portable)
set(FOVEAL_INSTRUCTION_SETS portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND FLOAT32_TARGETS avx2 avx512)
  list(APPEND FLOAT_TARGETS avx2 avx512 avx512_bf16 amx_bf16)
  list(APPEND BYTE_TARGETS avx2 avx2_vnni avx512 avx512_vnni amx_int8)
  list(APPEND ALL_TARGETS avx2 avx2_vnni avx512 avx512_vnni avx512_bf16 amx_int8 amx_bf16)
  list(APPEND FOVEAL_INSTRUCTION_SETS avx2 avx2_vnni avx512 avx512_vnni avx512_bf16 amx)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  list(APPEND FLOAT32_TARGETS neon)
  list(APPEND FLOAT_TARGETS neon neon_bf16)
  list(APPEND BYTE_TARGETS neon neon_dot neon_i8mm)
  list(APPEND ALL_TARGETS neon neon_dot neon_bf16 neon_i8mm)
  list(APPEND FOVEAL_INSTRUCTION_SETS neon neon_dot neon_bf16 neon_i8mm)
endif()

# Each target has an enumerator, a header in simd/, a number of lanes, and compiler options.
set(avx2_options -mavx2 -mfma -mf16c -mbmi2)
set(avx512_options ${avx2_options} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
set(portable_target kPortable portable 4)
set(avx2_target kAvx2 avx2 8 ${avx2_options})
set(avx2_vnni_target kAvx2Vnni avx2 8 ${avx2_options} -mavxvnni -DFOVEAL_BYTE_DOT)
set(avx512_target kAvx512 avx512 16 ${avx512_options})
set(avx512_vnni_target kAvx512Vnni avx512 16 ${avx512_options} -mavx512vnni -DFOVEAL_BYTE_DOT)
set(avx512_bf16_target kAvx512Bf16 avx512 16 ${avx512_options} -mavx512bf16 -DFOVEAL_BFLOAT16_DOT)
set(amx_int8_target kAmxInt8 avx512 16 ${avx512_options} -mavx512vnni -DFOVEAL_BYTE_DOT
  -DFOVEAL_MATRIX_UNIT)
set(amx_bf16_target kAmxBf16 avx512 16 ${avx512_options} -mavx512bf16 -DFOVEAL_BFLOAT16_DOT
  -DFOVEAL_MATRIX_UNIT)
if(APPLE)  # on top of the M1's features, which include dotprod
  set(bf16_options "SHELL:-Xclang -target-feature -Xclang +bf16")
  set(i8mm_options "SHELL:-Xclang -target-feature -Xclang +i8mm")
else()
  set(dot_options -march=armv8.2-a+dotprod)
  set(bf16_options -march=armv8.2-a+bf16)
  set(i8mm_options -march=armv8.2-a+dotprod+i8mm)
endif()
set(neon_target kNeon neon 4)
set(neon_dot_target kNeonDot neon 4 ${dot_options} -DFOVEAL_BYTE_DOT)
set(neon_bf16_target kNeonBf16 neon 4 ${bf16_options} -DFOVEAL_BFLOAT16_DOT -DFOVEAL_MMLA)
set(neon_i8mm_target kNeonI8mm neon 4 ${i8mm_options} -DFOVEAL_BYTE_DOT -DFOVEAL_MMLA)

# Such a build takes a fraction of the time, but runs only on processors like this one.
option(FOVEAL_NATIVE "Compile the kernels of this machine's instruction set alone" OFF)
if(FOVEAL_NATIVE)
  try_run(status built ${CMAKE_BINARY_DIR} ${CMAKE_CURRENT_LIST_DIR}/native.cpp
    CMAKE_FLAGS "-DINCLUDE_DIRECTORIES=${PROJECT_SOURCE_DIR}/src;${PROJECT_SOURCE_DIR}/include"
    COMPILE_DEFINITIONS -DFOVEAL_MACHINE_SOURCE=\"core/os/${FOVEAL_OS}/machine.cpp\"
    LINK_OPTIONS -pthread
    RUN_OUTPUT_VARIABLE native COMPILE_OUTPUT_VARIABLE log)
  if(NOT built OR NOT status EQUAL 0)
    message(FATAL_ERROR "Cannot tell this machine's instruction set: ${native}${log}")
  endif()
  string(REGEX REPLACE ".*\n" "" native "${native}")  # what an emulator said first
  list(POP_FRONT native FOVEAL_INSTRUCTION_SETS float32 bfloat16 bytes)
  set(enumerated portable avx2 avx2_vnni avx512 avx512_vnni avx512_bf16 amx_bf16 amx_int8
    neon neon_dot neon_bf16 neon_i8mm)
  foreach(kind float32 bfloat16 bytes)
    list(GET enumerated ${${kind}} ${kind})
  endforeach()
  set(FLOAT32_TARGETS ${float32})
  set(FLOAT_TARGETS ${float32} ${bfloat16})
  set(BYTE_TARGETS ${bytes})
  if(FOVEAL_CUDA OR FOVEAL_WEBGPU)  # whose weights have the portable layout
    list(APPEND BYTE_TARGETS portable)
  endif()
endif()

# foveal_add_kernels(owner FLOAT32 sources... FLOAT sources... BYTE sources...)
#
# The linker keeps its first copy of an inline function. So `owner` is a static library that its
# users link whole, with plain code first and then these, from worst to best.
function(foveal_add_kernels owner)
  cmake_parse_arguments(PARSE_ARGV 1 sources "" "" "FLOAT32;FLOAT;BYTE")
  foreach(kind FLOAT32 FLOAT BYTE)  # for dispatch.hpp
    set(names "")
    foreach(name IN LISTS ${kind}_TARGETS)
      list(GET ${name}_target 0 enumerator)
      list(APPEND names ${enumerator})
    endforeach()
    list(JOIN names "," names)
    target_compile_definitions(${owner} PRIVATE FOVEAL_${kind}_TARGETS=${names})
  endforeach()
  if(FOVEAL_NATIVE)
    target_compile_definitions(${owner} PRIVATE FOVEAL_ONLY_ISA="${FOVEAL_INSTRUCTION_SETS}")
  endif()
  foreach(name IN LISTS ALL_TARGETS)
    set(sources "")
    foreach(kind FLOAT32 FLOAT BYTE)
      if(name IN_LIST ${kind}_TARGETS)
        list(APPEND sources ${sources_${kind}})
      endif()
    endforeach()
    if(NOT sources)
      continue()
    endif()
    set(options ${${name}_target})
    list(POP_FRONT options enumerator header lanes)
    set(objects ${owner}_${name})
    add_library(${objects} OBJECT ${sources})
    target_link_libraries(${objects} PRIVATE foveal_settings)
    set_target_properties(${objects} PROPERTIES UNITY_BUILD OFF)
    target_compile_definitions(${objects} PRIVATE
      FOVEAL_NAMESPACE=${name}
      FOVEAL_TARGET=${enumerator}
      FOVEAL_LANES=${lanes}
      FOVEAL_SIMD_HEADER="backends/cpu/simd/${header}.hpp")
    # Only the written fused multiply-adds: results must not depend on what was inlined where.
    target_compile_options(${objects} PRIVATE ${options} -ffp-contract=off -fno-math-errno -Wno-psabi
      # GCC 12 takes the deliberately undefined values in its own intrinsics for mistakes.
      $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>)
    if(header STREQUAL "neon")
      # For Arm, GCC hoists loads before it allocates registers, which spills a tile's sums.
      target_compile_options(${objects} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
    endif()
    if(CMAKE_BUILD_TYPE STREQUAL "Sanitize")
      # Checks on pointers pin every variable of an unrolled tile in memory, and one file then takes
      # over ten minutes to compile. Each access is still checked for its address.
      target_compile_options(${objects} PRIVATE
        -fno-sanitize=alignment,null,object-size,pointer-overflow,vptr
        -fno-sanitize-address-use-after-scope -fsanitize-address-outline-instrumentation)
    endif()
    target_sources(${owner} PRIVATE $<TARGET_OBJECTS:${objects}>)
  endforeach()
endfunction()
