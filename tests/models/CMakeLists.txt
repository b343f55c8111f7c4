add_subdirectory(files)
strata_test(models SOURCES models_test.cpp LIBRARIES strata_models strata_model_files)
