# Compiles CPU kernels once for each target of src/backends/cpu/target.hpp.

function(foveal_add_kernel_target owner name enumerator header)
  cmake_parse_arguments(PARSE_ARGV 4 KERNEL "" "" "OPTIONS;SOURCES")
  set(objects ${owner}_${name})
  add_library(${objects} OBJECT ${KERNEL_SOURCES})
  target_link_libraries(${objects} PRIVATE foveal_settings)
  target_compile_definitions(${objects} PRIVATE
    FOVEAL_NAMESPACE=${name}
    FOVEAL_TARGET=${enumerator}
    FOVEAL_SIMD_HEADER="backends/cpu/simd/${header}.hpp")
  # Only the written fused multiply-adds: results must not depend on what was inlined where.
  target_compile_options(${objects} PRIVATE ${KERNEL_OPTIONS}
    -ffp-contract=off -fno-math-errno -Wno-psabi
    # GCC 12 takes the deliberately undefined values in its own intrinsics for mistakes.
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>)
  target_sources(${owner} PRIVATE $<TARGET_OBJECTS:${objects}>)
endfunction()

# The linker keeps its first copy of an inline function, so `owner` is a static library whose users
# link it whole, with plain code first and then these in rising order.
function(foveal_add_kernels owner)
  foveal_add_kernel_target(${owner} portable kPortable portable SOURCES ${ARGN})
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set(avx2 -mavx2 -mfma -mf16c -mbmi2)
    set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    foveal_add_kernel_target(${owner} avx2 kAvx2 avx2 OPTIONS ${avx2} SOURCES ${ARGN})
    foveal_add_kernel_target(${owner} avx512 kAvx512 avx512 OPTIONS ${avx512} SOURCES ${ARGN})
    foveal_add_kernel_target(${owner} avx512_bf16 kAvx512Bf16 avx512
      OPTIONS ${avx512} -mavx512bf16 -DFOVEAL_BFLOAT16_DOT SOURCES ${ARGN})
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    foveal_add_kernel_target(${owner} neon kNeon neon SOURCES ${ARGN})
    foveal_add_kernel_target(${owner} neon_bf16 kNeonBf16 neon
      OPTIONS -march=armv8.2-a+bf16 -DFOVEAL_BFLOAT16_DOT SOURCES ${ARGN})
  endif()
endfunction()
