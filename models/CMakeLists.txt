add_subdirectory(files)

find_package(OpenMP REQUIRED COMPONENTS CXX)

strata_sources(sources . families layers units)
strata_library(models
  SOURCES ${sources}
  PUBLIC strata_core
  PRIVATE OpenMP::OpenMP_CXX)
