add_subdirectory(job)
add_subdirectory(watch)

strata_sources(sources . checkpoints recovery run setup)
strata_library(engine
  SOURCES ${sources}
  PUBLIC strata_checkpoint strata_cpu strata_cuda_loader strata_data strata_job strata_model_files strata_models strata_offload strata_parallel
  PRIVATE PkgConfig::hdf5 strata_conformance strata_io strata_watch)
set_source_files_properties(train.cpp PROPERTIES COMPILE_DEFINITIONS STRATA_VERSION="${PROJECT_VERSION}")
