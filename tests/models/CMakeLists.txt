add_subdirectory(files)
strata_test(models SOURCES fp8_linear_test.cpp gradients_test.cpp head_test.cpp lora_rounding_test.cpp models_test.cpp
  LIBRARIES strata_cpu strata_models strata_model_files)
