strata_sources(sources .)
strata_library(job
  SOURCES ${sources}
  PUBLIC strata_core)
