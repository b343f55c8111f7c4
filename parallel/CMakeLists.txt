strata_library(parallel
  SOURCES
    compile.cpp program.cpp
    passes/add_activations.cpp passes/add_batches.cpp passes/add_recomputation.cpp passes/add_results.cpp
    passes/add_state.cpp passes/add_updates.cpp passes/add_waits.cpp passes/assign_buffers.cpp
    passes/order_compute.cpp
    verifier/verify.cpp verifier/verify_gradients.cpp verifier/verify_memory.cpp verifier/verify_order.cpp
  PUBLIC strata_core)
