strata_library(parallel
  SOURCES
    compile.cpp fill_tiers.cpp footprint.cpp layout.cpp orders.cpp program.cpp schedule.cpp seat.cpp
    step_size.cpp traffic.cpp
    passes/add_activations.cpp passes/add_batches.cpp passes/add_gradients.cpp passes/add_recomputation.cpp
    passes/add_results.cpp passes/add_stage_transfers.cpp passes/add_state.cpp passes/add_tied_transfers.cpp
    passes/add_updates.cpp passes/add_waits.cpp passes/add_weights.cpp passes/assign_buffers.cpp
    passes/add_device_stays.cpp passes/add_disk_stays.cpp passes/add_prefetch.cpp passes/add_tied_delay.cpp
    passes/add_snapshots.cpp passes/order_compute.cpp passes/stays.cpp
    verifier/outline.cpp verifier/verify.cpp verifier/verify_flow.cpp verifier/verify_gradients.cpp
    verifier/verify_meetings.cpp verifier/verify_memory.cpp verifier/verify_order.cpp
    verifier/verify_copies.cpp verifier/verify_results.cpp verifier/verify_snapshots.cpp
    plan_rotation.cpp rotation.cpp passes/add_fences.cpp passes/add_owned_gradients.cpp
    passes/add_slot_transfers.cpp verifier/verify_rotation.cpp
  PUBLIC strata_core)
