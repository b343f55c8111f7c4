add_subdirectory(job)

strata_library(engine
  SOURCES
    doctor.cpp environment.cpp evaluate.cpp generate.cpp preview_data.cpp ranks.cpp train.cpp
    run/batch_layout.cpp run/collect_weights.cpp run/engine.cpp run/executor.cpp run/optimizer.cpp
    run/state_transfer.cpp run/teams.cpp run/tracer.cpp
    setup/agreement.cpp setup/batch_sizes.cpp setup/cores.cpp setup/inputs.cpp setup/kernel_scratch.cpp
    setup/make_layout.cpp setup/make_plan.cpp setup/make_stages.cpp setup/memory_budget.cpp
    setup/open_device.cpp setup/prepared_job.cpp
  PUBLIC strata_cpu strata_cuda_loader strata_data strata_job strata_model_files strata_models strata_parallel
  PRIVATE strata_conformance)
