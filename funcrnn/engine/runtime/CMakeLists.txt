option(FUNCRNN_SANITIZE "Build with AddressSanitizer and UBSan, and with 64-byte vectors on any processor" OFF)

add_compile_options(-O2 -ftree-vectorize -Wall -Wextra -fno-math-errno)
if(FUNCRNN_SANITIZE)
  add_compile_options(-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
  add_compile_definitions(FUNCRNN_SANITIZE)
endif()

set(sources
  time/chunks time/ffi time/group time/in_order time/rounds time/vectors
  handlers library loader sort
  ffi generated instruction_sets memory outer_sums product product_routines routines task threads)
list(TRANSFORM sources REPLACE "(.+)" "native/\\1.cc")
add_library(funcrnn_cpu MODULE ${sources})
set_target_properties(funcrnn_cpu PROPERTIES SUFFIX ".so")
target_link_libraries(funcrnn_cpu PRIVATE ${CMAKE_DL_LIBS})
target_include_directories(funcrnn_cpu SYSTEM PRIVATE "${XLA_INCLUDE_DIR}")

# One build of a file in kernels/: its name, the bytes of a vector, the registers for a product's sums, and its flags.
function(add_kernels file name vector_bytes accumulators)
  add_library(kernels_${name} OBJECT native/kernels/${file}.cc)
  target_compile_options(kernels_${name} PRIVATE -ffp-contract=fast -fno-trapping-math -Wno-psabi ${ARGN})
  target_compile_definitions(
    kernels_${name} PRIVATE FUNCRNN_SET=${name} FUNCRNN_VECTOR_BYTES=${vector_bytes} FUNCRNN_ACCUMULATORS=${accumulators})
  target_link_libraries(funcrnn_cpu PRIVATE kernels_${name})
  target_compile_definitions(funcrnn_cpu PRIVATE FUNCRNN_HAS_${name})
endfunction()

# The kernels for a matrix unit, if the compiler is recent enough to know its flag.
include(CheckCXXCompilerFlag)
function(add_unit file name vector_bytes flag)
  check_cxx_compiler_flag(${flag} FUNCRNN_COMPILES_${name})
  if(FUNCRNN_COMPILES_${name})
    add_kernels(${file} ${name} ${vector_bytes} 24 ${flag} ${ARGN})
  endif()
endfunction()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" FUNCRNN_X86_64)
check_cxx_symbol_exists(__aarch64__ "" FUNCRNN_ARM64)
if(FUNCRNN_X86_64)
  set(avx512 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma)
  add_kernels(kernels avx512 64 24 ${avx512})
  add_unit(pairs avx512_pairs 64 -mavx512bf16 ${avx512})
  add_unit(quads avx512_quads 64 -mavx512vnni ${avx512})
  add_kernels(kernels avx2 32 12 -mavx2 -mfma -mf16c)
endif()
if(FUNCRNN_ARM64)
  add_kernels(kernels neon 16 24)
  add_unit(pairs neon_pairs 16 ${FUNCRNN_ARMV8_2}+bf16)
  add_unit(quads neon_quads 16 ${FUNCRNN_ARMV8_2}+dotprod)
else()
  add_kernels(kernels portable 16 8)
endif()
if(FUNCRNN_SANITIZE)
  add_kernels(kernels emulated512 64 24)
  add_kernels(pairs emulated512_pairs 64 24)
  add_kernels(quads emulated512_quads 64 24)
endif()

install(TARGETS funcrnn_cpu LIBRARY DESTINATION funcrnn/engine/runtime)
