strata_library(parallel
  SOURCES
    compile.cpp layout.cpp orders.cpp program.cpp schedule.cpp seat.cpp
    passes/add_activations.cpp passes/add_batches.cpp passes/add_gradients.cpp passes/add_recomputation.cpp
    passes/add_results.cpp passes/add_stage_transfers.cpp passes/add_state.cpp passes/add_tied_transfers.cpp
    passes/add_updates.cpp passes/add_waits.cpp passes/add_weights.cpp passes/assign_buffers.cpp
    passes/order_compute.cpp
    verifier/outline.cpp verifier/verify.cpp verifier/verify_flow.cpp verifier/verify_gradients.cpp
    verifier/verify_meetings.cpp verifier/verify_memory.cpp verifier/verify_order.cpp
    verifier/verify_results.cpp
  PUBLIC strata_core)
