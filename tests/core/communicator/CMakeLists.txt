# One suite, for every back end.
add_library(communicator_suite OBJECT suite.cpp)
target_compile_options(communicator_suite PRIVATE -O0)
target_link_libraries(communicator_suite PUBLIC strata_core GTest::gtest)

# On a real GPU it needs one rank, and no MPI.
strata_test(nccl SOURCES gpu_ranks.cpp LIBRARIES communicator_suite strata_cuda_loader)
if(TARGET strata_cuda)
  add_dependencies(nccl_test strata_cuda)
endif()

add_executable(communicator_test mpi_ranks.cpp faults.cpp)
target_compile_options(communicator_test PRIVATE -O0)
target_link_libraries(communicator_test PRIVATE communicator_suite strata_cpu strata_cuda_loader strata_mpi)
add_test(NAME communicator_without_mpirun COMMAND communicator_test cpu)
foreach(ranks 1 2 3 4)
  strata_mpi_test(communicator_cpu_${ranks} ${ranks} communicator_test cpu)
endforeach()

# The job must end by itself, with this message. Only a test of the timeout has a short one.
function(fault_test name device fault message)
  set(timeout 120)
  if(message MATCHES "waited ([0-9]+) s")
    set(timeout ${CMAKE_MATCH_1})
  endif()
  strata_mpi_test(communicator_${device}_${name} 3 communicator_test ${device} ${fault} ${timeout})
  set_tests_properties(communicator_${device}_${name} PROPERTIES PASS_REGULAR_EXPRESSION "error: [^\n]*${message}")
  set_property(TEST communicator_${device}_${name} APPEND PROPERTY ENVIRONMENT ${ARGN})
endfunction()

fault_test(other_count cpu other_count "out of step: rank . is in an all-reduce \\(sum\\) of [89] fp32 values")
fault_test(other_call cpu other_call "out of step: rank . is in an all-")
fault_test(other_message cpu other_message "out of step: rank 1 is in an exchange, but rank 0")
fault_test(sends_first cpu sends_first "waited 2 s for rank . in an exchange")
fault_test(frozen_rank cpu frozen_rank "waited 2 s for rank 2 in an all-reduce")
fault_test(frozen_host cpu frozen_host "Rank 0 waited 2 s for rank 2 in a meeting")

if(NOT TARGET strata_nccl_emulated)
  return()
endif()
add_dependencies(communicator_test strata_cuda_emulated)
foreach(ranks 1 2 3 4)
  strata_mpi_test(communicator_emulated_${ranks} ${ranks} communicator_test emulated)
endforeach()
set_property(TEST communicator_emulated_3 APPEND PROPERTY ENVIRONMENT STRATA_EMULATOR_SEED=3)

fault_test(other_count emulated other_count "rank 0 called ncclAllReduce.count 8.* rank 2 called ncclAllReduce.count 9")
fault_test(other_call emulated other_call "rank 0 called ncclAllReduce.* rank 2 called ncclAllGather")
fault_test(other_message emulated other_message "mismatched NCCL calls: rank 1 called ncclRecv")
fault_test(sends_first emulated sends_first "waited 2 s for NCCL in an exchange with rank")
fault_test(frozen_rank emulated frozen_rank "waited 2 s for NCCL in an all-reduce .* among ranks 0-2")
fault_test(frozen_in_two emulated frozen_in_two "waited 2 s for NCCL in an all-reduce .* among ranks 0-2"
           STRATA_EMULATOR_NCCL_FAULT=abort)
fault_test(frozen_blocking emulated frozen_blocking "waited 2 s for NCCL in an all-reduce .* among ranks 0-2")
fault_test(frozen_at_start emulated frozen_at_start "waited 2 s for NCCL in the start-up among ranks 0-2")
fault_test(stuck_launch emulated blocking "waited 2 s for NCCL in the launch .* among ranks 0-2"
           STRATA_EMULATOR_NCCL_FAULT=launch)
fault_test(old_nccl emulated none "NCCL 2.26.5.* 2.27.3" STRATA_EMULATOR_NCCL_FAULT=old)
fault_test(isolated emulated none "invalid device ordinal.*--gpus-per-node" STRATA_EMULATOR_NCCL_FAULT=isolated)
fault_test(unordered emulated unordered "missing stream wait")
fault_test(broken_p2p emulated none "waited 2 s .* among ranks 0-2.*NCCL_P2P_DISABLE=1"
           STRATA_EMULATOR_NCCL_FAULT=p2p)
fault_test(broken_network emulated none "among ranks 0-2: remote error" STRATA_EMULATOR_NCCL_FAULT=network)
