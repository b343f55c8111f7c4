strata_test(parallel
  SOURCES compile_test.cpp plans.cpp schedule_test.cpp verifier_test.cpp
  LIBRARIES strata_parallel rapidcheck)
