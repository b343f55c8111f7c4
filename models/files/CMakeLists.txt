find_package(CURL 7.68 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

strata_sources(sources .)
strata_library(model_files
  SOURCES ${sources}
  PUBLIC strata_core
  PRIVATE CURL::libcurl OpenSSL::Crypto)
set_source_files_properties(adapter.cpp quantizer.cpp PROPERTIES COMPILE_OPTIONS -fopenmp-simd)
