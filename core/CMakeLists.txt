find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)

strata_library(core
  SOURCES communicator.cpp dtype.cpp error.cpp file.cpp json.cpp ops.cpp rank_group.cpp text.cpp
  PUBLIC fmt::fmt
  PRIVATE nlohmann_json::nlohmann_json)

add_subdirectory(cpu)
add_subdirectory(conformance)
add_subdirectory(mpi)
add_subdirectory(cuda)
