strata_test(resume SOURCES frozen_test.cpp host_levels_test.cpp phases_test.cpp positions_test.cpp quantized_test.cpp
  recovery_test.cpp resume_test.cpp tools_test.cpp
  LIBRARIES strata_test_runs strata_launcher PkgConfig::hdf5)
strata_test(export SOURCES export_test.cpp LIBRARIES strata_test_runs strata_launcher)
strata_test(whole_folder SOURCES pieces_test.cpp whole_folder_test.cpp LIBRARIES strata_test_runs PkgConfig::hdf5)
