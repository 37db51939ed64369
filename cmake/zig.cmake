# A toolchain file that builds with the `ziglang` package, which needs no tool or header of the system.
# It builds for this machine, or for -DZIG_TARGET=aarch64-macos, x86_64-windows-gnu and the like.
include("${CMAKE_CURRENT_LIST_DIR}/packages.cmake")
list(APPEND CMAKE_MODULE_PATH "${CMAKE_CURRENT_LIST_DIR}")
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES Python_EXECUTABLE ZIG_TARGET)

find_python_package(ziglang ziglang)
find_program(ZIG zig PATHS "${ziglang}" NO_DEFAULT_PATH)
if(NOT ZIG)
  message(FATAL_ERROR "The ziglang package is not installed for ${Python_EXECUTABLE}.")
endif()

# The oldest systems that JAX runs on.
if(NOT ZIG_TARGET AND CMAKE_HOST_WIN32)
  set(ZIG_TARGET native-windows-gnu)
elseif(NOT ZIG_TARGET AND CMAKE_HOST_APPLE)
  set(ZIG_TARGET native-macos.11.0)
elseif(NOT ZIG_TARGET)
  set(ZIG_TARGET native-linux-gnu.2.17)
endif()
if(ZIG_TARGET MATCHES "linux")
  set(CMAKE_SYSTEM_NAME Linux)
else()
  set(CMAKE_SYSTEM_NAME Zig)
endif()

# Zig would use every instruction of this processor, and a wheel must run on others.
set(CMAKE_CXX_COMPILER "${ZIG}" c++ --target=${ZIG_TARGET} -mcpu=baseline)
set(CMAKE_CXX_FLAGS_INIT "-g0 -fomit-frame-pointer")
set(CMAKE_MODULE_LINKER_FLAGS_INIT -s)
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
# Zig's spelling of -march=armv8.2-a.
set(FUNCRNN_ARMV8_2 -mcpu=generic+v8_2a)

# CMake's checks link nothing, because Zig builds a C++ library, for a minute, for each new way of linking.
set(CMAKE_CXX_COMPILER_ID_FLAGS_ALWAYS -c)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_CXX_CREATE_STATIC_LIBRARY "\"${ZIG}\" ar rcs <TARGET> <OBJECTS>")
