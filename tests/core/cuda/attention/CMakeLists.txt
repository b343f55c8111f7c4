strata_test(attention_division
  SOURCES division_test.cpp ${PROJECT_SOURCE_DIR}/core/cuda/attention/tiles.cpp
  LIBRARIES strata_cudnn_batches)
