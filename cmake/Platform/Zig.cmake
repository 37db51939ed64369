# Zig takes the same command line for macOS and Windows as for Linux. CMake's own rules for those two systems would look
# for Xcode or for a resource compiler, and pass linker flags that Zig does not know.
set_property(GLOBAL PROPERTY TARGET_SUPPORTS_SHARED_LIBS TRUE)
set(CMAKE_SHARED_LIBRARY_CREATE_C_FLAGS -shared)
set(CMAKE_DL_LIBS "")
