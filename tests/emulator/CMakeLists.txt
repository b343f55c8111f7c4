# The CUDA emulator, and the plug-in `cuda-emulated`: the sources of core/cuda, built for the host. Neither is
# ever installed.

if(NOT STRATA_CUDA_FOUND)
  return()
endif()
find_package(Boost CONFIG QUIET COMPONENTS context)
if(NOT Boost_FOUND OR NOT CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  message(WARNING "The CUDA emulator is left out: it needs GCC and Boost.Context (libboost-context-dev).")
  return()
endif()

# Shared, so that a test and the plug-ins that it loads see one device. Its symbols get a version of their own,
# which keeps them apart from NVIDIA's in a process that loads both.
add_library(strata_emulator SHARED
  access.cpp cublas_descriptors.cpp cublas_matmul.cpp cudart_device.cpp cudart_memory.cpp cudart_streams.cpp
  fibers.cpp host_watch.cpp kernel.cpp machine.cpp matmul.cpp memory.cpp races.cpp streams.cpp tensor_cores.cpp)
target_include_directories(strata_emulator SYSTEM PUBLIC ${STRATA_CUDA_INCLUDE_DIRS})
target_link_libraries(strata_emulator PUBLIC strata_core PRIVATE Boost::context)
target_compile_options(strata_emulator PRIVATE -fno-semantic-interposition -fno-plt)
target_link_options(strata_emulator PRIVATE LINKER:--default-symver LINKER:--exclude-libs,ALL
                                            LINKER:-Bsymbolic-functions)

add_library(strata_emulator_hooks OBJECT hooks.cpp)
target_link_libraries(strata_emulator_hooks PUBLIC strata_emulator)

# What runs on fibers must not use AddressSanitizer, and the inner loops work on ranges already checked.
set_source_files_properties(fibers.cpp hooks.cpp kernel.cpp matmul.cpp races.cpp tensor_cores.cpp PROPERTIES
  COMPILE_OPTIONS "-O2;-fno-plt;-fno-sanitize=all")

# strata_emulate(TARGET SOURCE...) adds CUDA sources to a target of the current folder, built for the emulator.
function(strata_emulate target)
  set(kernels ${ARGN})
  list(FILTER kernels INCLUDE REGEX "\\.cu$")
  set(options -O2 -fno-plt -fno-strict-aliasing -Wno-unknown-pragmas
      -include ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/shim.h
      # hooks.cpp answers these checks.
      -fno-sanitize=address -fsanitize=thread,alignment,bounds -fsanitize-recover=alignment,bounds
      --param=tsan-instrument-func-entry-exit=0 -Wno-unused-command-line-argument)
  set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${options}")
  target_sources(${target} PRIVATE ${ARGN})
  target_compile_definitions(${target} PRIVATE STRATA_CUDA_EMULATED)
  target_link_libraries(${target} PRIVATE strata_emulator_hooks)
endfunction()

add_library(strata_cuda_emulated MODULE)
strata_emulate(strata_cuda_emulated ${STRATA_CUDA_SOURCES})
target_link_libraries(strata_cuda_emulated PRIVATE ${CMAKE_DL_LIBS})
target_link_options(strata_cuda_emulated PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
set_target_properties(strata_cuda_emulated PROPERTIES CXX_VISIBILITY_PRESET hidden)

strata_test(emulator SOURCES cublas_test.cpp host_threads_test.cpp kernel_test.cpp runtime_test.cpp tensor_cores_test.cpp
  LIBRARIES strata_emulator)
strata_emulate(emulator_test sample_kernels.cu)

if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/nccl/CMakeLists.txt)
  add_subdirectory(nccl)
endif()
