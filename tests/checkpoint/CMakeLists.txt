strata_test(checkpoint
  SOURCES cluster.cpp crash_test.cpp forgetful_file_system.cpp levels_test.cpp manifest_test.cpp
    rank_group_test.cpp reader_test.cpp thread_ranks.cpp
  LIBRARIES strata_checkpoint)
