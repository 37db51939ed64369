# Builds the native libraries. Without a C++ compiler it builds nothing, and funcrnn runs on lax.scan.
cmake_minimum_required(VERSION 3.18...3.30)
project(funcrnn LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  message(WARNING "Found no GCC or Clang for a POSIX system: funcrnn will run on lax.scan, which is slower.")
  return()
endif()
enable_language(CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(NOT XLA_INCLUDE_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0], end='/include')"
    OUTPUT_VARIABLE XLA_INCLUDE_DIR)
endif()
if(NOT EXISTS "${XLA_INCLUDE_DIR}/xla/ffi/api/ffi.h")
  message(FATAL_ERROR "Found no XLA headers. Install jaxlib for ${Python_EXECUTABLE}, or set Python_EXECUTABLE.")
endif()

add_subdirectory(funcrnn/engine/runtime)
add_subdirectory(funcrnn/engine/targets/cuda)
