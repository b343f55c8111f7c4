strata_library(job
  SOURCES job.cpp key_types.cpp keys.cpp paths.cpp reference.cpp run_folder.cpp scalars.cpp setting.cpp
          settings_reader.cpp stages_key.cpp
  PUBLIC strata_core)
