find_package(Threads REQUIRED)

strata_sources(sources .)
strata_test(model_files
  SOURCES ${sources}
  LIBRARIES strata_model_files strata_models Threads::Threads)
