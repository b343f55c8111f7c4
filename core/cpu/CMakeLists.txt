find_package(hwy REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)

# oneDNN's own CMake package insists on OpenCL's headers, which only its GPU engine needs.
find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.hpp REQUIRED)
find_library(DNNL_LIBRARY dnnl REQUIRED)

add_library(strata_cpu_dependencies INTERFACE)
target_link_libraries(strata_cpu_dependencies INTERFACE
  hwy::hwy OpenMP::OpenMP_CXX Threads::Threads ${DNNL_LIBRARY})
target_include_directories(strata_cpu_dependencies SYSTEM INTERFACE ${DNNL_INCLUDE_DIR})

# Kernels are built for AVX-512, AVX2 or NEON, and for a portable baseline. They keep vectors in arrays, which
# rules out SVE.
target_compile_definitions(strata_cpu_dependencies INTERFACE
  "HWY_DISABLED_TARGETS=(~(HWY_AVX3|HWY_AVX2|HWY_NEON|HWY_EMU128|HWY_SCALAR))")

strata_library(cpu
  SOURCES activation.cpp attention.cpp cpu_device.cpp cpu_stream.cpp cross_entropy.cpp elementwise.cpp
          host.cpp host_collectives.cpp kernels.cpp linear.cpp native_products.cpp norm.cpp optimizer.cpp
          product.cpp product_schedule.cpp thread_pool.cpp workers.cpp
  PUBLIC strata_core
  PRIVATE strata_cpu_dependencies)

# On aarch64 GCC hoists a product's loads until its sums spill from the registers. On x86 this pass is off.
target_compile_options(strata_cpu PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
