find_package(nanobind CONFIG REQUIRED)

# `cuda` is the library of kernels, if any.
function(foveal_add_module name cuda)
  file(GLOB sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/*.cpp)
  nanobind_add_module(${name} STABLE_ABI NB_SUPPRESS_WARNINGS ${sources})
  set_target_properties(${name} PROPERTIES OUTPUT_NAME _native)
  target_link_libraries(${name} PRIVATE
    "$<LINK_LIBRARY:WHOLE_ARCHIVE,foveal_attention_code,foveal_engine_code>" ${cuda})
endfunction()

if(SKBUILD)
  foveal_add_module(_native "$<TARGET_NAME_IF_EXISTS:foveal_cuda>")
  install(TARGETS _native LIBRARY DESTINATION .)
endif()
