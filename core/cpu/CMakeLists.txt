find_package(hwy REQUIRED)
find_package(Threads REQUIRED)

add_library(strata_cpu_dependencies INTERFACE)
target_link_libraries(strata_cpu_dependencies INTERFACE hwy::hwy Threads::Threads)

# Kernels are built for AVX-512, AVX2 or NEON, and for a portable baseline. They keep vectors in arrays, which
# rules out SVE.
target_compile_definitions(strata_cpu_dependencies INTERFACE
  "HWY_DISABLED_TARGETS=(~(HWY_AVX3|HWY_AVX2|HWY_NEON|HWY_EMU128|HWY_SCALAR))")

# Each of these includes itself once for each instruction set.
set(vector_code activation.cpp attention.cpp cached_attention.cpp convolution.cpp cross_entropy.cpp
                dequantize.cpp elementwise.cpp expert_rows.cpp fp8.cpp gated_delta.cpp gated_delta_backward.cpp
                norm.cpp optimizer.cpp product.cpp router.cpp transport.cpp)
set_source_files_properties(${vector_code} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

strata_library(cpu
  SOURCES ${vector_code} bf16_products.cpp cpu_communicator.cpp cpu_device.cpp cpu_stream.cpp
          grouped_linear.cpp host.cpp kernels.cpp linear.cpp product_schedule.cpp thread_pool.cpp workers.cpp
  PUBLIC strata_core
  PRIVATE strata_cpu_dependencies)

target_compile_options(strata_cpu PRIVATE -fopenmp-simd)

# On aarch64 GCC hoists a product's loads until its sums spill from the registers. On x86 this pass is off.
target_compile_options(strata_cpu PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
