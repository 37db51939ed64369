# Sets `result` to the folder of a package of Python_EXECUTABLE, or to nothing if that is not installed.
function(find_python_package result name)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -X utf8 -c "import ${name}; print(${name}.__path__[0], end='')"
    OUTPUT_VARIABLE folder
    ENCODING UTF8
    ERROR_QUIET)
  file(TO_CMAKE_PATH "${folder}" folder)
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()
