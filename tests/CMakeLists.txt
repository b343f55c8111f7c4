find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

strata_library(test_support SOURCES support.cpp PUBLIC strata_core GTest::gtest)

add_subdirectory(emulator)
add_subdirectory(core)
add_subdirectory(data)
add_subdirectory(models)
add_subdirectory(parallel)
add_subdirectory(engine)
add_subdirectory(launcher)
