# The WebGPU backend needs only wgpu-native's headers to build, and loads its library at run time.

# Python's wgpu package has both. A plain build takes it only if the system has no wgpu-native.
if(NOT SKBUILD)
  find_package(Python QUIET COMPONENTS Interpreter)
endif()
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import importlib.util as u; print(*u.find_spec('wgpu').submodule_search_locations, end='')"
  OUTPUT_VARIABLE wgpu_package ERROR_QUIET)
if(SKBUILD)
  set(FOVEAL_WGPU_HEADERS ${wgpu_package}/resources)
  set(FOVEAL_WGPU_LIBRARY libwgpu_native.so)  # the package gives the path when it runs
else()
  find_path(FOVEAL_WGPU_HEADERS wgpu.h PATHS ${wgpu_package}/resources PATH_SUFFIXES webgpu REQUIRED)
  find_library(FOVEAL_WGPU_LIBRARY NAMES wgpu_native wgpu_native-release
    PATHS ${FOVEAL_WGPU_HEADERS} REQUIRED)
endif()

add_library(foveal_wgpu INTERFACE)
target_include_directories(foveal_wgpu SYSTEM INTERFACE ${FOVEAL_WGPU_HEADERS})
target_compile_definitions(foveal_wgpu INTERFACE
  FOVEAL_WITH_WEBGPU FOVEAL_WGPU_LIBRARY="${FOVEAL_WGPU_LIBRARY}")
target_link_libraries(foveal_wgpu INTERFACE ${CMAKE_DL_LIBS})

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
