find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)

strata_sources(sources .)
strata_library(core
  SOURCES ${sources}
  PUBLIC fmt::fmt
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::xxhash Threads::Threads ${CMAKE_DL_LIBS})

add_subdirectory(cpu)
add_subdirectory(conformance)
add_subdirectory(io)
add_subdirectory(mpi)
add_subdirectory(topology)
add_subdirectory(cuda)
