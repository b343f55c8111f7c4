find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
find_package(simdjson REQUIRED)
pkg_check_modules(data_libraries REQUIRED IMPORTED_TARGET GLOBAL libpcre2-8 libutf8proc libxxhash
  libzstd zlib)
pkg_check_modules(hdf5 REQUIRED IMPORTED_TARGET GLOBAL hdf5)

strata_sources(sources . chat jinja readers tokenizer)
strata_library(data
  SOURCES ${sources}
  PUBLIC strata_core
  PRIVATE PkgConfig::data_libraries PkgConfig::hdf5 simdjson::simdjson Threads::Threads ${CMAKE_DL_LIBS})

add_subdirectory(arrow)
