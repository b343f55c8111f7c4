strata_sources(sources .)
strata_test(data
  SOURCES ${sources}
  LIBRARIES strata_data rapidcheck)
set_source_files_properties(formats_test.cpp PROPERTIES
  COMPILE_DEFINITIONS $<$<TARGET_EXISTS:strata_arrow>:STRATA_HAS_ARROW>)
