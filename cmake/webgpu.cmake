# The WebGPU backend needs only wgpu-native's headers to build, and loads its library at run time.

set(wgpu_version 0.33.0)  # of Python's wgpu package, as in pyproject.toml

# That package has both. A plain build takes its headers only if the system has none.
foveal_find_python_package(wgpu_package wgpu)
if(SKBUILD)
  set(FOVEAL_WGPU_HEADERS ${wgpu_package}/resources)
else()
  find_path(FOVEAL_WGPU_HEADERS wgpu.h PATHS ${wgpu_package}/resources PATH_SUFFIXES webgpu REQUIRED)
endif()

add_library(foveal_wgpu INTERFACE)
target_include_directories(foveal_wgpu SYSTEM INTERFACE ${FOVEAL_WGPU_HEADERS})
target_compile_definitions(foveal_wgpu INTERFACE FOVEAL_WITH_WEBGPU
  FOVEAL_WGPU_VERSION="${wgpu_version}"
  FOVEAL_WGPU_NAME="$<$<NOT:$<PLATFORM_ID:Windows>>:lib>wgpu_native"
  FOVEAL_WGPU_SUFFIX="${CMAKE_SHARED_LIBRARY_SUFFIX}")

# Writes the definition of shader_file(), with the text of each shader in `folder`.
function(foveal_embed_shaders folder output)
  file(GLOB shaders CONFIGURE_DEPENDS ${folder}/*.wgsl)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${shaders})
  set(cases "")
  foreach(shader IN LISTS shaders)
    cmake_path(GET shader STEM name)
    file(READ ${shader} text)
    string(APPEND cases "  if (name == \"${name}\") return R\"wgsl(${text})wgsl\";\n")
  endforeach()
  file(CONFIGURE OUTPUT ${output} @ONLY CONTENT [[
#include <string_view>

namespace foveal::webgpu {
std::string_view shader_file(std::string_view name) {
@cases@  return {};
}
}  // namespace foveal::webgpu
]])
endfunction()
