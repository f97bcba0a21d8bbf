cmake_minimum_required(VERSION 3.26)
project(jax_moe LANGUAGES CXX)

set(JAX_MOE_CUDA AUTO CACHE STRING
    "Build the CUDA module: AUTO (when nvcc is found), ON, WHEELS (with NVIDIA's wheels) or OFF")
if(NOT JAX_MOE_CUDA MATCHES "^(AUTO|ON|WHEELS|OFF)$")
  message(FATAL_ERROR "JAX_MOE_CUDA must be AUTO, ON, WHEELS or OFF; got '${JAX_MOE_CUDA}'")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(${PROJECT_SOURCE_DIR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Sets `variable` to a folder inside an installed Python package, without importing the package.
function(find_in_package variable package folder)
  if(NOT ${variable})
    execute_process(
      COMMAND ${Python_EXECUTABLE} -c
              "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
      OUTPUT_VARIABLE root OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
    set(${variable} ${root}/${folder} PARENT_SCOPE)
  endif()
endfunction()

find_in_package(XLA_INCLUDE_DIR jaxlib include)
add_library(ffi_problems STATIC ffi/problems.cc)
target_include_directories(ffi_problems SYSTEM PUBLIC ${XLA_INCLUDE_DIR})

function(add_backend_module backend)
  nanobind_add_module(_${backend} NB_SUPPRESS_WARNINGS NOMINSIZE ffi/${backend}_module.cc)
  target_link_libraries(_${backend} PRIVATE ${backend}_kernels ffi_problems)
  install(TARGETS _${backend} LIBRARY DESTINATION jax_moe COMPONENT ${backend})
endfunction()

# CPU: one source file for each instruction set, chosen at run time.
file(GLOB cpu_sources CONFIGURE_DEPENDS cpu/*.cc)
add_library(cpu_kernels STATIC ${cpu_sources})
target_link_libraries(cpu_kernels PUBLIC Threads::Threads)

# The kernels rely on fused multiply-add, and pass vectors only within their own file.
function(add_cpu_isa name)
  target_sources(cpu_kernels PRIVATE cpu/isa/${name}.cc)
  set_property(SOURCE cpu/isa/${name}.cc PROPERTY COMPILE_OPTIONS -ffp-contract=fast -Wno-psabi ${ARGN})
endfunction()

add_cpu_isa(portable)
add_cpu_isa(amx_model -O1)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_cpu_isa(avx2 ${avx2})
  add_cpu_isa(avx512 ${avx512})
  add_cpu_isa(avx512_bf16 ${avx512} -mavx512bf16)
  add_cpu_isa(amx ${avx512} -mavx512bf16 -mavx512vbmi -mamx-tile -mamx-bf16)
endif()
add_backend_module(cpu)

# CUDA
if(JAX_MOE_CUDA STREQUAL "WHEELS")
  find_in_package(CUDAToolkit_ROOT nvidia.cu13 .)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_ROOT}/bin/nvcc)
  # nvcc looks in lib64, and CMake for a library without a version: the wheels have neither.
  string(APPEND CMAKE_CUDA_FLAGS_INIT " -L${CUDAToolkit_ROOT}/lib")
  set(CUDA_CUDART ${CUDAToolkit_ROOT}/lib/libcudart.so.13 CACHE FILEPATH "")
elseif(JAX_MOE_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(JAX_MOE_CUDA STREQUAL "ON" AND NOT CMAKE_CUDA_COMPILER)
    message(FATAL_ERROR "JAX_MOE_CUDA=ON, but no working nvcc was found. Put one (CUDA 12.5 or later)"
                        " on PATH, or set JAX_MOE_CUDA=WHEELS to download NVIDIA's compiler.")
  endif()
endif()
if(JAX_MOE_CUDA AND CMAKE_CUDA_COMPILER)
  set(JAX_MOE_CUDA_ARCHITECTURES "80;90-real" CACHE STRING "Targets of the kernels that run on any card")
  set(CMAKE_CUDA_ARCHITECTURES ${JAX_MOE_CUDA_ARCHITECTURES})
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
  find_package(CUDAToolkit 12.5 REQUIRED)
  find_in_package(CUTLASS_INCLUDE_DIR cutlass_library source/include)
  include_directories(SYSTEM ${CUTLASS_INCLUDE_DIR})
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xptxas=-warn-spills>")

  file(GLOB hopper_sources CONFIGURE_DEPENDS cuda/hopper/*.cu)
  add_library(hopper_kernels OBJECT ${hopper_sources})
  set_target_properties(hopper_kernels PROPERTIES CUDA_ARCHITECTURES 90a-real)
  file(GLOB cuda_sources CONFIGURE_DEPENDS cuda/*.cu cuda/*.cc cuda/mma/*.cu)
  add_library(cuda_kernels STATIC ${cuda_sources} $<TARGET_OBJECTS:hopper_kernels>)
  target_link_libraries(cuda_kernels PUBLIC CUDA::cudart_static)
  add_backend_module(cuda)
endif()
