find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)

strata_library(core
  SOURCES communicator.cpp dtype.cpp error.cpp file.cpp installation.cpp json.cpp ops.cpp rank_group.cpp
    shared_memory.cpp text.cpp text_decoder.cpp vitals.cpp
  PUBLIC fmt::fmt
  PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

add_subdirectory(cpu)
add_subdirectory(conformance)
add_subdirectory(io)
add_subdirectory(mpi)
add_subdirectory(cuda)
