# The stand-in for NCCL, which the emulated plug-in loads in its place.

if(NOT STRATA_NCCL_INCLUDE_DIR)
  return()
endif()
find_package(MPI REQUIRED COMPONENTS C)

add_library(strata_nccl_emulated MODULE launch.cpp nccl.cpp)
target_link_libraries(strata_nccl_emulated PRIVATE strata_emulator MPI::MPI_C)
target_compile_definitions(strata_nccl_emulated PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
target_link_options(strata_nccl_emulated PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
add_dependencies(strata_cuda_emulated strata_nccl_emulated)
