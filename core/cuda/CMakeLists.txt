# The loader is always built. The plug-in is built wherever nvcc is found.

option(STRATA_CUDA "Build the CUDA plug-in if nvcc is found" ON)
option(STRATA_CUDA_RELEASE "Build for every supported GPU instead of STRATA_CUDA_ARCHITECTURE" OFF)
set(STRATA_CUDA_ARCHITECTURE 90 CACHE STRING "The GPU to build for: 80 for an A100, 90 for an H100, ...")

strata_library(cuda_loader SOURCES plugin_loader.cpp PUBLIC strata_core PRIVATE ${CMAKE_DL_LIBS})

set(STRATA_CUDA_FOUND OFF CACHE INTERNAL "")
set(STRATA_CUDA_SOURCES "" CACHE INTERNAL "")
if(STRATA_CUDA AND NOT CMAKE_CUDA_COMPILER)
  find_program(STRATA_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(STRATA_NVCC)
    set(CMAKE_CUDA_COMPILER ${STRATA_NVCC})
  endif()
endif()
if(NOT STRATA_CUDA OR NOT CMAKE_CUDA_COMPILER)
  message(STATUS "The CUDA plug-in is left out: nvcc was not found, or STRATA_CUDA is off")
  return()
endif()

set(CMAKE_CUDA_ARCHITECTURES ${STRATA_CUDA_ARCHITECTURE})
set(CMAKE_CUDA_FLAGS_RELEASE "-O2")
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  message(WARNING "The CUDA plug-in is left out: it needs CUDA 12 or newer, and ${CMAKE_CUDA_COMPILER} is "
                  "${CMAKE_CUDA_COMPILER_VERSION}. Choose another with -DCMAKE_CUDA_COMPILER=PATH.")
  return()
endif()
find_package(CUDAToolkit REQUIRED)
set(STRATA_CUDA_FOUND ON CACHE INTERNAL "")
set(STRATA_CUDA_INCLUDE_DIRS ${CUDAToolkit_INCLUDE_DIRS} CACHE INTERNAL "")

# A plain number stands for machine code and PTX, from which the driver compiles for later GPUs.
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  set(all_architectures 80-real 86-real 89-real 90)
else()
  set(all_architectures 80-real 86-real 89-real 90-real 100-real 120)
endif()
if(STRATA_CUDA_RELEASE)
  set(CMAKE_CUDA_ARCHITECTURES ${all_architectures})
endif()

# CMake knows nvcc's flag for C++20 only from 3.25.2 on.
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  set(CMAKE_CUDA17_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA_STANDARD 17)
else()
  set(CMAKE_CUDA_STANDARD 20)
endif()
set(CMAKE_CUDA_EXTENSIONS OFF)

# fmt 9 turns constexpr off under nvcc, and then fails to compile as C++20.
set(nvcc_options --expt-relaxed-constexpr -DFMT_USE_CONSTEXPR=1
                 -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers
                 -Xptxas=--warn-on-spills)
if(STRATA_WARNINGS_AS_ERRORS)
  list(APPEND nvcc_options --Werror=all-warnings -Xptxas=--warning-as-error -Xcompiler=-Werror)
endif()

if(NOT STRATA_CUDA_RELEASE)
  list(APPEND nvcc_options --no-compress)  # the test cuda_no_traps reads the PTX
endif()

add_library(strata_cuda MODULE)
target_compile_options(strata_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_options}>")
target_link_libraries(strata_cuda PRIVATE strata_core CUDA::cudart_static CUDA::cublasLt)
target_link_options(strata_cuda PRIVATE LINKER:--exclude-libs,ALL,--no-undefined)
set_target_properties(strata_cuda PROPERTIES CUDA_RUNTIME_LIBRARY None)

# strata_cuda_sources(FILE...) adds sources to the plug-in, and to the list that the emulator compiles again.
function(strata_cuda_sources)
  list(TRANSFORM ARGN PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/ OUTPUT_VARIABLE paths)
  target_sources(strata_cuda PRIVATE ${paths})
  list(PREPEND paths ${STRATA_CUDA_SOURCES})
  set(STRATA_CUDA_SOURCES "${paths}" CACHE INTERNAL "")
endfunction()

strata_cuda_sources(
  arenas.cpp blas.cpp cuda_device.cpp cuda_stream.cpp requirements.cpp delta/chunked.cu delta/recurrent.cu
  kernels/cross_entropy.cu kernels/elementwise.cu kernels/embedding.cu kernels/linear.cpp kernels/norm.cu
  kernels/convolution.cu kernels/gated_delta.cu kernels/lora.cu kernels/sums.cu kernels/weights.cu
  kernels/adamw8.cu kernels/dequantize.cu kernels/fp8.cu kernels/transport.cu
  experts/plain_products.cu experts/router.cu experts/row_passes.cu experts/sort.cu experts/tensor_products.cu)

# Registers are allotted anew for each GPU, so this target checks the kernels that use most for spills on all of them.
add_library(kernels_on_all_gpus OBJECT EXCLUDE_FROM_ALL
  attention/fused.cu delta/chunked.cu experts/tensor_products.cu kernels/lora.cu)
target_compile_options(kernels_on_all_gpus PRIVATE ${nvcc_options})
target_link_libraries(kernels_on_all_gpus PRIVATE strata_core)
set_target_properties(kernels_on_all_gpus PROPERTIES CUDA_ARCHITECTURES "${all_architectures}"
                                                     EXPORT_COMPILE_COMMANDS OFF)

add_subdirectory(attention)
add_subdirectory(hopper)
add_subdirectory(nccl)
