strata_sources(sources . cluster keys memory search simulator)
strata_library(planner SOURCES ${sources} PUBLIC strata_cpu strata_job strata_models strata_offload PRIVATE strata_topology)
