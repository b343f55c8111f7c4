# Only NCCL's header is needed here. The library is loaded when a job first has two ranks.

find_path(STRATA_NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_HOME PATH_SUFFIXES include)
if(NOT STRATA_NCCL_INCLUDE_DIR)
  message(STATUS "Jobs on several GPUs are left out: nccl.h was not found")
  strata_cuda_sources(without_nccl.cpp)
  return()
endif()

strata_cuda_sources(connection.cpp library.cpp nccl_communicator.cpp watchdog.cpp)
target_include_directories(strata_cuda SYSTEM PRIVATE ${STRATA_NCCL_INCLUDE_DIR})
target_link_libraries(strata_cuda PRIVATE ${CMAKE_DL_LIBS})
set(STRATA_CUDA_INCLUDE_DIRS ${STRATA_CUDA_INCLUDE_DIRS} ${STRATA_NCCL_INCLUDE_DIR} CACHE INTERNAL "")
