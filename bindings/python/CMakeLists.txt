find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native NB_SUPPRESS_WARNINGS
  attention.cpp device.cpp engine.cpp module.cpp view.cpp)
target_link_libraries(_native PRIVATE
  "$<LINK_LIBRARY:WHOLE_ARCHIVE,foveal_attention_code,foveal_engine_code>")
install(TARGETS _native LIBRARY DESTINATION foveal)
