# The launcher of generated CUDA kernels. It needs XLA's FFI headers (XLA_INCLUDE_DIR) and no CUDA toolkit.
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  return()
endif()

add_library(funcrnn_cuda MODULE launcher.cc)
target_compile_options(funcrnn_cuda PRIVATE -Wall -Wextra)
target_include_directories(funcrnn_cuda SYSTEM PRIVATE ${XLA_INCLUDE_DIR})
target_link_libraries(funcrnn_cuda PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS funcrnn_cuda LIBRARY DESTINATION funcrnn/engine/targets/cuda)
