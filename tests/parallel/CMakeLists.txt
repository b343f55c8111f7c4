strata_test(parallel
  SOURCES compile_test.cpp offload_test.cpp plans.cpp rotation_test.cpp schedule_test.cpp verifier_test.cpp
  LIBRARIES strata_planner rapidcheck)
