strata_sources(sources .)
strata_library(run_folder SOURCES ${sources} PUBLIC strata_job PRIVATE strata_io)
