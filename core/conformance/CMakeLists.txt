strata_library(conformance
  SOURCES adamw8_check.cpp adamw_check.cpp attention_reference.cpp cases.cpp checks.cpp conformance.cpp
          convolution_reference.cpp expert_cases.cpp expert_checks.cpp expert_reference.cpp
          fp8_cases.cpp gated_delta_reference.cpp lora_check.cpp quantized_cases.cpp recurrent_cases.cpp
          recurrent_checks.cpp reference.cpp rotated_norm_check.cpp router_checks.cpp stream_cases.cpp
          transport_cases.cpp trial.cpp
  PUBLIC strata_core)
