if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.1)
  message(STATUS "The fused product for Hopper is left out: it needs st.async, from CUDA 12.1")
  return()
endif()

# These instructions exist on sm_90a alone, so the kernel is built for it whatever the plug-in's targets are.
add_library(strata_cuda_hopper OBJECT gated_product.cu)
target_compile_options(strata_cuda_hopper PRIVATE ${nvcc_options} -gencode=arch=compute_90a,code=sm_90a)
target_compile_definitions(strata_cuda_hopper PUBLIC STRATA_WITH_HOPPER)
target_link_libraries(strata_cuda_hopper PRIVATE strata_core)
set_target_properties(strata_cuda_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
target_link_libraries(strata_cuda PRIVATE strata_cuda_hopper)
