strata_sources(sources . passes)
strata_library(offload SOURCES ${sources} PUBLIC strata_io strata_parallel)
