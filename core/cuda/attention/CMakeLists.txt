strata_cuda_sources(attention.cpp cached.cu cudnn.cu fused.cu sinks.cu tiled.cu tiles.cpp)
target_link_libraries(strata_cuda PRIVATE ${CMAKE_DL_LIBS})

# What calls cuDNN is a module of its own, built where cuDNN 9 and its front end's headers are found.
option(STRATA_CUDNN "Build cuDNN's attention if cuDNN and its front end are found" ON)
find_path(CUDNN_INCLUDE_DIR cudnn_graph.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_library(CUDNN_LIBRARY NAMES cudnn libcudnn.so.9 HINTS ${CUDAToolkit_LIBRARY_DIR})
find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h HINTS ${PROJECT_SOURCE_DIR}/build/cudnn-frontend/include)
if(NOT STRATA_CUDNN OR STRATA_SANITIZERS OR NOT CUDNN_INCLUDE_DIR OR NOT CUDNN_LIBRARY
   OR NOT CUDNN_FRONTEND_INCLUDE_DIR OR NOT TARGET CUDA::nvrtc)
  message(STATUS "cuDNN's attention is left out: it needs cuDNN 9, its front end, STRATA_CUDNN and no sanitizer")
  return()
endif()

add_library(strata_cudnn MODULE cudnn_graph.cpp)
target_include_directories(strata_cudnn SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR} ${CUDNN_FRONTEND_INCLUDE_DIR})
target_link_libraries(strata_cudnn PRIVATE strata_core CUDA::cudart_static CUDA::nvrtc ${CUDNN_LIBRARY})
# Hidden symbols and discarded sections keep the module from needing what it never calls.
target_link_options(strata_cudnn PRIVATE LINKER:--exclude-libs,ALL,--no-undefined,--gc-sections)
set_target_properties(strata_cudnn PROPERTIES CXX_VISIBILITY_PRESET hidden)
# The front end only describes graphs. Optimising it costs minutes and gains microseconds.
set_source_files_properties(cudnn_graph.cpp PROPERTIES COMPILE_OPTIONS "-O0;-ffunction-sections"
                                                       COMPILE_DEFINITIONS CUDNN_FRONTEND_SKIP_JSON_LIB)

target_compile_definitions(strata_cuda PRIVATE STRATA_WITH_CUDNN)
add_dependencies(strata_cuda strata_cudnn)
