# Sets `variable` to the folder of a Python package, or to nothing. It is not imported.
function(foveal_find_python_package variable name)
  if(NOT Python_EXECUTABLE)
    find_program(Python_EXECUTABLE NAMES python3 python NO_CACHE)
  endif()
  execute_process(
    COMMAND ${Python_EXECUTABLE} -X utf8 -c
      "import importlib.util as u; print(*u.find_spec('${name}').submodule_search_locations, end='')"
    OUTPUT_VARIABLE folder ENCODING UTF8 ERROR_QUIET)
  cmake_path(SET folder "${folder}")
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()
