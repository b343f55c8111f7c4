find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

strata_library(test_support SOURCES support.cpp PUBLIC strata_core GTest::gtest)

find_package(MPI REQUIRED COMPONENTS C)

# strata_mpi_test(NAME RANKS TARGET ARGUMENT...) runs a program under mpirun, as any user and on any number of
# cores. Open MPI leaves memory unfreed, so leaks are not looked for.
function(strata_mpi_test name ranks target)
  add_test(NAME ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    COMMAND ${MPIEXEC_EXECUTABLE} --allow-run-as-root --oversubscribe --bind-to none --mca btl self,vader
            -np ${ranks} $<TARGET_FILE:${target}> ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300 ENVIRONMENT ASAN_OPTIONS=detect_leaks=0)
endfunction()

add_subdirectory(emulator)
add_subdirectory(core)
add_subdirectory(job)
add_subdirectory(data)
add_subdirectory(models)
add_subdirectory(parallel)
add_subdirectory(offload)
add_subdirectory(checkpoint)
add_subdirectory(planner)
add_subdirectory(engine)
add_subdirectory(launcher)
add_subdirectory(jobs)
add_subdirectory(docs)
add_subdirectory(fuzz)
