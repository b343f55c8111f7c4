add_executable(ranks_test experts_test.cpp layouts_test.cpp paces_test.cpp rank_runs.cpp resharding_test.cpp
                          resources_test.cpp transport_test.cpp)
target_compile_options(ranks_test PRIVATE -O0)
target_link_libraries(ranks_test PRIVATE strata_test_runs strata_launcher strata_mpi)

strata_mpi_test(ranks 8 ranks_test --gtest_filter=-*Expert*)
strata_mpi_test(ranks_experts 8 ranks_test --gtest_filter=*Expert*)
set_tests_properties(ranks ranks_experts PROPERTIES TIMEOUT 900 COST 1)  # the longest start first

if(STRATA_SANITIZERS)
  strata_mpi_test(ranks_core 4 ranks_test --gtest_filter=*Core*)
endif()

if(TARGET strata_nccl_emulated)
  target_sources(ranks_test PRIVATE nccl_test.cpp)
  add_dependencies(ranks_test strata_cuda_emulated)
  strata_mpi_test(ranks_emulated 4 ranks_test emulated --gtest_filter=*Core*)
  set_property(TEST ranks_emulated APPEND PROPERTY ENVIRONMENT STRATA_EMULATOR_SEED=5)

  # scripts/check-combinations runs them all. These four have all three axes of a layout, and round-robin, among them.
  add_executable(combinations_test combinations_test.cpp rank_runs.cpp)
  target_compile_options(combinations_test PRIVATE -O0)
  target_link_libraries(combinations_test PRIVATE strata_test_runs strata_emulator strata_mpi)
  add_dependencies(combinations_test strata_cuda_emulated strata_nccl_emulated)
  strata_mpi_test(combinations 8 combinations_test emulated --gtest_filter=*/0:*/1:*/11:*/50)
endif()
