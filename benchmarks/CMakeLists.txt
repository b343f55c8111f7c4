foreach(program cuda_attention cuda_experts cuda_recurrences)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE strata_cuda_loader)
endforeach()

add_executable(kernel_times kernel_times.cpp)
target_link_libraries(kernel_times PRIVATE strata_engine strata_launcher)

find_package(OpenMP REQUIRED COMPONENTS CXX)
strata_library(limit_loops SOURCES limit_loops.cpp PUBLIC strata_cpu strata_cpu_dependencies OpenMP::OpenMP_CXX)
set_target_properties(strata_limit_loops PROPERTIES UNITY_BUILD OFF)
foreach(program cpu_experts cpu_kernels machine_limits update_pass)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE strata_limit_loops)
endforeach()

# oneDNN's own CMake package insists on OpenCL's headers, which only its GPU engine needs.
find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.hpp REQUIRED)
find_library(DNNL_LIBRARY dnnl REQUIRED)

target_sources(cpu_kernels PRIVATE onednn_products.cpp)
target_link_libraries(cpu_kernels PRIVATE ${DNNL_LIBRARY})
target_include_directories(cpu_kernels SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})

find_package(MPI REQUIRED COMPONENTS C)
add_library(message_meter SHARED message_meter.cpp)
target_link_libraries(message_meter PRIVATE MPI::MPI_C)
target_compile_definitions(message_meter PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)

add_library(slow_files SHARED slow_files.cpp)
target_link_libraries(slow_files PRIVATE ${CMAKE_DL_LIBS})

add_executable(store_rates store_rates.cpp)
target_link_libraries(store_rates PRIVATE strata_offload)

if(TARGET strata_unit_traffic)
  add_executable(cuda_traffic cuda_traffic.cpp)
  target_link_libraries(cuda_traffic PRIVATE strata_unit_traffic)
endif()
