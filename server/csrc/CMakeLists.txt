cmake_minimum_required(VERSION 3.21)
project(tokenloom_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python 3.11 COMPONENTS Interpreter Development.Module REQUIRED)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Each instruction set gets a module of its own. In a shared one, the linker could hand the portable
# path a copy of an inline function that was compiled for AVX-512.
function(add_kernel_path path)
  set(module _kernels_${path})
  nanobind_add_module(${module} NOMINSIZE NOSTRIP NB_DOMAIN tokenloom NB_SUPPRESS_WARNINGS
    attention.cpp cohorts.cpp compact.cpp experts.cpp float8_product.cpp integer_product.cpp kv_cache.cpp linear.cpp
    low_rank.cpp matrix.cpp module.cpp norm.cpp pool.cpp probe.cpp program.cpp quantize.cpp recurrent.cpp sampler.cpp)
  target_compile_definitions(${module} PRIVATE KERNEL_PATH=${path} MODULE_NAME=${module})
  # GCC 12 wrongly reports its own AVX-512 headers as uninitialized.
  target_compile_options(${module} PRIVATE -ffp-contract=off -fno-math-errno -fno-strict-aliasing
    -Wall -Wextra $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized> ${ARGN})
  target_precompile_headers(${module} PRIVATE <algorithm> <cmath> <functional> <memory> <span> <vector> simd_bytes.h)
  target_link_libraries(${module} PRIVATE Threads::Threads)
  install(TARGETS ${module} LIBRARY DESTINATION tokenloom_server/backends/cpu)
endfunction()

add_kernel_path(portable)
option(PORTABLE_ONLY "A quicker build, which runs only with --kernel-path portable" OFF)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT PORTABLE_ONLY)
  add_kernel_path(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c -mtune=icelake-server)
  add_kernel_path(avx512 ${avx512})
  add_kernel_path(avx512_bf16 ${avx512} -mavx512bf16)
endif()
