# Whole jobs with few settings, run as a user runs them. Each file is a program of its own.
strata_sources(sources .)
foreach(source ${sources})
  string(REGEX REPLACE "_test\\.cpp$" "" name ${source})
  strata_test(${name} SOURCES ${source} ../launcher/process.cpp LIBRARIES strata_launcher strata_model_files)
  target_compile_definitions(${name}_test PRIVATE
    STRATA_PROGRAMS="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}" STRATA_MPIRUN="${MPIEXEC_EXECUTABLE}")
  add_dependencies(${name}_test strata)
endforeach()
