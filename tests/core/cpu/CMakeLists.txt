strata_test(cpu SOURCES adamw8_test.cpp device_test.cpp kernels_test.cpp update_test.cpp
  LIBRARIES strata_cpu strata_conformance)
