strata_test(job SOURCES keys_test.cpp run_folder_test.cpp LIBRARIES strata_run_folder)
