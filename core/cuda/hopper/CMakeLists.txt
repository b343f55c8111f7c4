if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.1)
  message(STATUS "The kernels for Hopper are left out: they need st.async, from CUDA 12.1")
  return()
endif()

# These instructions exist on sm_90a alone, so these kernels are built for it whatever the plug-in's targets are.
add_library(strata_cuda_hopper OBJECT attention.cu experts.cu gated_product.cu)
target_compile_options(strata_cuda_hopper PRIVATE ${nvcc_options}
                       -gencode=arch=compute_90a,code=[sm_90a,compute_90a])
target_compile_definitions(strata_cuda_hopper PUBLIC STRATA_WITH_HOPPER)
target_link_libraries(strata_cuda_hopper PRIVATE strata_core)
set_target_properties(strata_cuda_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
target_link_libraries(strata_cuda PRIVATE strata_cuda_hopper)
