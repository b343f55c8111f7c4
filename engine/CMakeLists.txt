add_subdirectory(folder)
add_subdirectory(watch)

strata_sources(sources . checkpoints objectives optimizers recovery run setup)
strata_library(engine
  SOURCES ${sources}
  PUBLIC strata_checkpoint strata_cpu strata_cuda_loader strata_data strata_model_files strata_planner strata_run_folder
  PRIVATE PkgConfig::hdf5 strata_conformance strata_io strata_topology strata_watch)

# The template of a base model that is tuned on conversations.
set(plain_template_file ${PROJECT_SOURCE_DIR}/configs/chat/plain.jinja)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${plain_template_file})
file(READ ${plain_template_file} plain_template)
file(CONFIGURE OUTPUT generated/plain_template.inc CONTENT "R\"jinja(@plain_template@)jinja\"" @ONLY)
target_include_directories(strata_engine PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)

set_source_files_properties(train.cpp PROPERTIES COMPILE_DEFINITIONS STRATA_VERSION="${PROJECT_VERSION}")
