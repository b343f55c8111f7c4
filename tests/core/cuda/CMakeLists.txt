# Stand-ins for the loader's tests: a library without the entry point, and one whose dependency is not found.
add_library(cuda_absent_library SHARED stand_in.cpp)
add_library(cuda_foreign_plugin MODULE stand_in.cpp)
add_library(cuda_broken_plugin MODULE stand_in.cpp)
target_link_libraries(cuda_broken_plugin PRIVATE cuda_absent_library)
target_link_options(cuda_broken_plugin PRIVATE LINKER:--no-as-needed)
set_target_properties(cuda_absent_library cuda_foreign_plugin cuda_broken_plugin PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
  SKIP_BUILD_RPATH ON)

strata_test(cuda_loader SOURCES loader_test.cpp LIBRARIES strata_cuda_loader)
add_dependencies(cuda_loader_test cuda_foreign_plugin cuda_broken_plugin)
target_compile_definitions(cuda_loader_test PRIVATE
  FOREIGN_PLUGIN="$<TARGET_FILE:cuda_foreign_plugin>"
  BROKEN_PLUGIN="$<TARGET_FILE:cuda_broken_plugin>")

if(TARGET strata)
  add_test(NAME cuda_not_linked
           COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:strata> -DLIBRARY=$<TARGET_FILE:strata_shared>
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/not_linked.cmake)
endif()

if(NOT STRATA_CUDA_FOUND)
  return()
endif()

add_subdirectory(attention)

if(NOT STRATA_CUDA_RELEASE)
  add_test(NAME cuda_no_traps
           COMMAND ${CMAKE_COMMAND} -DPLUGIN=$<TARGET_FILE:strata_cuda> -P ${CMAKE_CURRENT_SOURCE_DIR}/no_traps.cmake)
endif()

target_compile_definitions(cuda_loader_test PRIVATE STRATA_HAS_CUDA_PLUGIN)
add_dependencies(cuda_loader_test strata_cuda)

# Links nothing from NVIDIA, so it can be carried to a machine with a GPU.
strata_test(cuda_gpu SOURCES gpu_test.cpp host_memory_test.cpp ../../models/lora_rounding_test.cpp
  LIBRARIES strata_cuda_loader strata_conformance strata_cpu strata_models strata_offload)
target_compile_definitions(cuda_gpu_test PRIVATE STRATA_TEST_ON_GPU)
add_dependencies(cuda_gpu_test strata_cuda)
set_tests_properties(cuda_gpu PROPERTIES SKIP_REGULAR_EXPRESSION "no NVIDIA driver")

if(TARGET strata_cuda_emulated)
  # benchmarks/cuda_traffic.cpp uses it too.
  strata_library(unit_traffic SOURCES unit_traffic.cpp PUBLIC strata_models PRIVATE strata_cuda_loader strata_emulator)
  add_dependencies(strata_unit_traffic strata_cuda_emulated)

  strata_test(cuda_emulated
    SOURCES emulated_test.cpp experts_test.cpp host_memory_test.cpp lora_traffic_test.cpp pipeline_test.cpp
            real_sizes_test.cpp tile_order_test.cpp traffic_test.cpp ../../models/lora_rounding_test.cpp
            ../../models/fp8_linear_test.cpp ${PROJECT_SOURCE_DIR}/core/cuda/requirements.cpp
    LIBRARIES strata_cuda_loader strata_conformance strata_cpu strata_emulator strata_offload strata_unit_traffic
              strata_model_files)
  target_compile_definitions(cuda_emulated_test PRIVATE STRATA_TEST_ON_EMULATOR)
  add_dependencies(cuda_emulated_test strata_cuda_emulated)
endif()
