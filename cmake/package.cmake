# The shared libraries foveal::attention and foveal::engine, and what find_package(foveal) needs.

if(SKBUILD)
  set(CMAKE_INSTALL_LIBDIR lib)  # where `foveal --cmake-dir` points
endif()
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

function(foveal_add_library name)
  set(library foveal_${name})
  add_library(${library} SHARED ${ARGN})
  add_library(foveal::${name} ALIAS ${library})
  target_link_libraries(${library} PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,${library}_code>")
  if(FOVEAL_CUDA)
    target_link_libraries(${library} PRIVATE foveal_cuda)
  endif()
  target_compile_features(${library} INTERFACE cxx_std_20)
  target_include_directories(${library} INTERFACE
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  set_target_properties(${library} PROPERTIES
    EXPORT_NAME ${name}
    LINKER_LANGUAGE CXX
    INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>)
  if(WIN32)  # names that both MSVC and MinGW look for
    set_target_properties(${library} PROPERTIES PREFIX "" IMPORT_PREFIX "" IMPORT_SUFFIX .lib)
  elseif(NOT SKBUILD)  # a wheel cannot hold symbolic links
    set_target_properties(${library} PROPERTIES
      VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
  endif()
  if(FOVEAL_OS STREQUAL "linux")
    target_link_options(${library} PRIVATE
      LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map LINKER:--no-undefined)
  endif()
  install(TARGETS ${library} EXPORT foveal)
endfunction()

foveal_add_library(attention bindings/c/functions.cpp bindings/c/structs.cpp)
if(FOVEAL_ENGINE)
  foveal_add_library(engine bindings/c/engine.cpp bindings/c/encoder.cpp)
  target_link_libraries(foveal_engine PUBLIC foveal_attention)
endif()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/foveal)
write_basic_package_version_file(fovealConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(DIRECTORY include/foveal TYPE INCLUDE)
install(EXPORT foveal NAMESPACE foveal:: FILE fovealConfig.cmake DESTINATION ${package_folder})
install(FILES ${PROJECT_BINARY_DIR}/fovealConfigVersion.cmake DESTINATION ${package_folder})
