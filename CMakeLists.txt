cmake_minimum_required(VERSION 3.18)
project(moefuse LANGUAGES CXX)

option(MOEFUSE_CORE_CHECK "Build tests/core/check.cpp in place of the Python module" OFF)
option(MOEFUSE_SANITIZE "Build with AddressSanitizer and UBSan, for .ci/sanitize" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(MOEFUSE_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  # Without any optimizing, the unrolled kernels' frames would outgrow a thread's stack.
  add_compile_options(${sanitizers} -Og -g1 -fno-omit-frame-pointer)
  add_link_options(${sanitizers})
endif()

# Left to fuse products and sums as it likes, a compiler rounds each tile shape differently.
set(core_options -Wall -Wextra -Wno-psabi -ffp-contract=off)

add_library(moefuse_core STATIC
  csrc/kernels.cpp csrc/attention/attention.cpp csrc/threads/thread_pool.cpp
  csrc/gemm/gemm.cpp csrc/gemm/layout.cpp csrc/gemm/rounding.cpp csrc/gemm/unpacking.cpp
  csrc/model/decoder.cpp csrc/model/delta_net.cpp csrc/model/feed_forward.cpp
  csrc/model/grouped_query.cpp csrc/model/latent.cpp csrc/model/moe.cpp csrc/model/routing.cpp
  csrc/offload/slot_pool.cpp csrc/offload/worker.cpp)
target_include_directories(moefuse_core PUBLIC csrc)
target_compile_options(moefuse_core PRIVATE ${core_options})

find_package(Threads REQUIRED)
target_link_libraries(moefuse_core PRIVATE Threads::Threads)
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(moefuse_core PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "This compiler has no OpenMP, so the CPU backend will run on one thread")
endif()

# Compiles csrc/simd over csrc/isa/<name>.h, into the namespace moefuse::<name>.
function(add_instruction_set name)
  add_library(${name} OBJECT csrc/simd/table.cpp)
  target_include_directories(${name} PRIVATE csrc)
  target_compile_definitions(${name} PRIVATE MOEFUSE_ISA=${name} MOEFUSE_ISA_HEADER="isa/${name}.h")
  target_compile_options(${name} PRIVATE ${core_options} ${ARGN})
  target_sources(moefuse_core PRIVATE $<TARGET_OBJECTS:${name}>)
  string(TOUPPER ${name} upper_name)
  target_compile_definitions(moefuse_core PRIVATE MOEFUSE_HAS_${upper_name})
endfunction()

# Asks the compiler, because CMAKE_SYSTEM_PROCESSOR names the host in some cross builds.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" MOEFUSE_X86)
check_cxx_symbol_exists(__aarch64__ "" MOEFUSE_ARM)

add_instruction_set(portable)
if(MOEFUSE_X86)
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512_vnni -mavx512f -mavx512bw -mavx512vl -mavx512vnni -mfma)
  if(CMAKE_SYSTEM_NAME STREQUAL Linux)
    include(CheckCXXSourceCompiles)
    check_cxx_source_compiles("int main() { asm(\"tilerelease\"); }" MOEFUSE_ASSEMBLES_AMX)
    if(MOEFUSE_ASSEMBLES_AMX)
      target_sources(avx512_vnni PRIVATE csrc/isa/amx.cpp)
      target_compile_definitions(moefuse_core PRIVATE MOEFUSE_HAS_AMX)
    else()
      message(WARNING "This assembler has no AMX, so the CPU backend will not use it")
    endif()
  endif()
elseif(MOEFUSE_ARM)
  add_instruction_set(neon_dot -march=armv8.2-a+dotprod)
endif()

if(MOEFUSE_CORE_CHECK)
  target_sources(portable PRIVATE tests/core/emulated_amx.cpp)
  add_executable(check tests/core/check.cpp)
  target_link_libraries(check PRIVATE moefuse_core)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_core NB_DOMAIN moefuse
  csrc/python/decoder.cpp csrc/python/gemm.cpp csrc/python/layers.cpp csrc/python/module.cpp
  csrc/python/offload.cpp csrc/python/unpacking.cpp csrc/python/values.cpp)
target_link_libraries(_core PRIVATE moefuse_core)
install(TARGETS _core LIBRARY DESTINATION moefuse/backends/cpu)
