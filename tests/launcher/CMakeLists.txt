strata_test(launcher SOURCES console_test.cpp deepspeed_test.cpp host_pool_test.cpp job_file_test.cpp project_test.cpp
  LIBRARIES strata_launcher strata_data)

# The built programs, run as a user runs them.
strata_test(command
  SOURCES checkpoint_test.cpp command_test.cpp data_command_test.cpp mpirun_test.cpp process.cpp watch_test.cpp
  LIBRARIES strata_launcher strata_watch)
strata_test(launch SOURCES launch_test.cpp process.cpp LIBRARIES strata_launcher)
strata_test(library SOURCES library_test.cpp process.cpp LIBRARIES Strata::strata)
foreach(test command_test launch_test library_test)
  target_compile_definitions(${test} PRIVATE
    STRATA_PROGRAMS="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}" STRATA_MPIRUN="${MPIEXEC_EXECUTABLE}")
  add_dependencies(${test} strata)
endforeach()
set_tests_properties(command launch PROPERTIES RUN_SERIAL ON)  # their jobs have timeouts of seconds
add_dependencies(command_test train_example)
add_dependencies(library_test strata-starcoder2)
