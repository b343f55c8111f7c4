strata_library(test_runs SOURCES runs.cpp PUBLIC strata_engine strata_test_support)
target_compile_options(strata_test_runs PRIVATE -O0)

add_subdirectory(checkpoints)
add_subdirectory(ranks)

strata_test(parity SOURCES parity_test.cpp tuning_test.cpp LIBRARIES strata_test_runs)
strata_test(offloading SOURCES offloading_test.cpp LIBRARIES strata_test_runs)
strata_test(training SOURCES decay_test.cpp fp8_test.cpp training_test.cpp LIBRARIES strata_test_runs strata_launcher)

if(TARGET strata_cuda)
  add_dependencies(parity_test strata_cuda)
endif()
if(TARGET strata_cuda_emulated)
  add_dependencies(parity_test strata_cuda_emulated)
  target_compile_definitions(parity_test PRIVATE STRATA_HAS_EMULATOR)
  strata_test(emulated_training SOURCES emulated_training_test.cpp numa_test.cpp
    LIBRARIES strata_test_runs strata_emulator strata_topology)
  add_dependencies(emulated_training_test strata_cuda_emulated)
endif()
