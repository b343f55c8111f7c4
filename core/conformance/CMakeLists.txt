strata_library(conformance
  SOURCES attention_reference.cpp cases.cpp checks.cpp conformance.cpp reference.cpp stream_cases.cpp trial.cpp
  PUBLIC strata_core)
