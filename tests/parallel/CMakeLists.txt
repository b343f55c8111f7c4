strata_test(parallel SOURCES parallel_test.cpp LIBRARIES strata_parallel rapidcheck)
