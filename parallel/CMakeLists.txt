strata_sources(sources . passes round_robin verifier)
strata_library(parallel SOURCES ${sources} PUBLIC strata_core)
