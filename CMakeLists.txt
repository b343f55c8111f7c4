cmake_minimum_required(VERSION 3.25)
project(Strata VERSION 0.1.0 LANGUAGES C CXX)

option(STRATA_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(STRATA_WARNINGS_AS_ERRORS "Fail the build on a compiler warning" ${PROJECT_IS_TOP_LEVEL})
set(STRATA_SANITIZERS "" CACHE STRING "Passed to -fsanitize=, such as address,undefined")

include(cmake/Targets.cmake)

add_subdirectory(core)
add_subdirectory(data)
add_subdirectory(models)
add_subdirectory(parallel)
add_subdirectory(engine)
add_subdirectory(launcher)

if(STRATA_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(benchmarks)
  add_subdirectory(examples)
endif()
