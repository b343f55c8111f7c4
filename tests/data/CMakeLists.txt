strata_test(data
  SOURCES dataset_test.cpp sampler_test.cpp tokenizer_test.cpp
  LIBRARIES strata_data rapidcheck)
