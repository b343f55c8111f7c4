strata_test(launcher SOURCES console_test.cpp job_file_test.cpp project_test.cpp LIBRARIES strata_launcher)

# The built programs, run as a user runs them.
strata_test(command SOURCES command_test.cpp mpirun_test.cpp process.cpp LIBRARIES strata_launcher)
target_compile_definitions(command_test PRIVATE
  STRATA_PROGRAMS="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}" STRATA_MPIRUN="${MPIEXEC_EXECUTABLE}")
add_dependencies(command_test strata train_example)
