add_subdirectory(files)

strata_sources(sources . families layers units)
strata_library(models SOURCES ${sources} PUBLIC strata_core)
