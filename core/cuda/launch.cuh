#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "core/cuda/check.h"
#include "core/cuda/geometry.h"
#include "core/cuda/view.h"

namespace strata::cuda {

// CUDA loads a kernel at its first launch unless asked earlier, and loading waits for the kernels that are
// running: for ever, if one of them is a collective that depends on this launch. A kernel gets more than 48
// KiB of shared memory only if it has asked for them here.
template <typename... Parameters>
void preload(void (*kernel)(Parameters...), size_t shared_bytes = 0) {
  const auto* address = reinterpret_cast<const void*>(kernel);
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, address), "loading a kernel");
  if (shared_bytes == 0) return;
  check(cudaFuncSetAttribute(address, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(shared_bytes)),
        "loading a kernel");
}

// A tensor becomes the View that the kernel declares.
template <typename Parameter, typename Argument>
Parameter as_parameter(const Argument& argument) {
  if constexpr (std::is_convertible_v<Argument, ConstTensor>) {
    return view_of<std::remove_pointer_t<decltype(Parameter::data)>>(argument);
  } else {
    return Parameter{argument};
  }
}

// The one way to start a kernel, so that the same sources build for the emulator.
template <typename... Parameters, typename... Arguments>
void launch(const char* name, void (*kernel)(Parameters...), const Geometry& geometry, cudaStream_t stream,
            const Arguments&... arguments) {
#ifdef __CUDACC__
  kernel<<<geometry.grid, geometry.block, geometry.shared_bytes, stream>>>(
      as_parameter<Parameters>(arguments)...);
#else
  emulator::launch(name, kernel, geometry.grid, geometry.block, geometry.shared_bytes, stream,
                   as_parameter<Parameters>(arguments)...);
#endif
  check(cudaGetLastError(), name);
}

}  // namespace strata::cuda
