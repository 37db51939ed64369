# What `pip install` runs. It builds the project apart, with the machine's compiler and failing that with Zig's.
#
# A build that fails never fails the install. Its errors are installed in place of the library, for
# funcrnn/engine/runtime/installed.py to show at the first use.
set(prefix "${PROJECT_BINARY_DIR}/built")
set(failures "")
file(REMOVE_RECURSE "${prefix}")

# Installs the libraries under `prefix` and sets `built`, or else adds to `failures`. Further arguments go to CMake.
function(try_to_build name)
  set(folder "${PROJECT_BINARY_DIR}/${name}")
  set(configure -S "${PROJECT_SOURCE_DIR}" -B "${folder}" -G "${CMAKE_GENERATOR}" ${ARGN})
  foreach(setting Python_EXECUTABLE CMAKE_MAKE_PROGRAM CMAKE_BUILD_TYPE XLA_INCLUDE_DIR)
    if(${setting})
      list(APPEND configure "-D${setting}=${${setting}}")
    endif()
  endforeach()
  cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
  set(build --build "${folder}" --parallel ${cores})
  set(install --install "${folder}" --prefix "${prefix}")

  foreach(stage configure build install)
    execute_process(COMMAND "${CMAKE_COMMAND}" ${${stage}} RESULT_VARIABLE status OUTPUT_VARIABLE log ERROR_VARIABLE log)
    message(STATUS "${log}")
    if(NOT status EQUAL 0)
      # The first error is the cause. CMake gives its own on the lines after the word.
      string(REGEX MATCH "CMake Error.*|[^\n]*error:[^\n]*" cause "${log}")
      if(cause STREQUAL "")
        set(cause "${log}")
      endif()
      string(REGEX REPLACE "[ \r\n]+" " " cause "${cause}")
      string(SUBSTRING "${cause}" 0 400 cause)
      set(failures "${failures}With the ${name} compiler: ${cause}\n" PARENT_SCOPE)
      return()
    endif()
  endforeach()
  set(built TRUE PARENT_SCOPE)
endfunction()

# On Windows, MSVC has no vector types, and GCC cannot align them on the stack.
if(NOT WIN32)
  set(own "")
  foreach(setting CMAKE_CXX_COMPILER CMAKE_CXX_FLAGS CMAKE_TOOLCHAIN_FILE CMAKE_OSX_ARCHITECTURES)
    if(${setting})
      list(APPEND own "-D${setting}=${${setting}}")
    endif()
  endforeach()
  try_to_build(system ${own})
endif()
if(NOT built)
  # These are meant for the other compiler, and may be why it failed.
  unset(ENV{CXXFLAGS})
  unset(ENV{LDFLAGS})
  try_to_build(ziglang "-DCMAKE_TOOLCHAIN_FILE=${PROJECT_SOURCE_DIR}/cmake/zig.cmake")
endif()

if(NOT built)
  message(WARNING "The native library was not built, so funcrnn will run on lax.scan, which is slower.\n${failures}")
  file(WRITE "${prefix}/funcrnn/engine/runtime/build_failure.txt" "${failures}")
endif()
install(DIRECTORY "${prefix}/" DESTINATION . USE_SOURCE_PERMISSIONS)
