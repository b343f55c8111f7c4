strata_test(cpu SOURCES cpu_test.cpp LIBRARIES strata_cpu strata_conformance)
