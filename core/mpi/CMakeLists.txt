find_package(MPI REQUIRED COMPONENTS C)

strata_library(mpi SOURCES mpi_group.cpp world.cpp PUBLIC strata_core PRIVATE MPI::MPI_C)
target_compile_definitions(strata_mpi PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
