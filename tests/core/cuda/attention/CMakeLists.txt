if(NOT TARGET strata_cuda_emulated)
  return()
endif()

strata_test(cuda_attention_choice
  SOURCES choice_test.cpp cudnn_stand_in.cpp tiles_test.cpp ${PROJECT_SOURCE_DIR}/core/cuda/attention/tiles.cpp
  LIBRARIES strata_conformance strata_cuda_loader strata_emulator)
add_dependencies(cuda_attention_choice_test strata_cuda_emulated)
