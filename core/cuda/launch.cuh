#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "core/cuda/check.h"
#include "core/cuda/geometry.h"
#include "core/cuda/view.h"

namespace strata::cuda {

// CUDA loads a kernel at its first launch unless asked earlier, and loading waits for the kernels that are
// running: for ever, if one of them is a collective that depends on this launch.
template <typename... Parameters>
void preload(void (*kernel)(Parameters...)) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)), "loading a kernel");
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

// The one way to start a kernel, so that the same sources build for the emulator. Shared memory is static.
template <typename... Parameters, typename... Arguments>
void launch(const char* name, void (*kernel)(Parameters...), const Geometry& geometry, cudaStream_t stream,
            const Arguments&... arguments) {
#ifdef __CUDACC__
  kernel<<<geometry.grid, geometry.block, 0, stream>>>(as_parameter<Parameters>(arguments)...);
#else
  emulator::launch(name, kernel, geometry.grid, geometry.block, stream,
                   as_parameter<Parameters>(arguments)...);
#endif
  check(cudaGetLastError(), name);
}

}  // namespace strata::cuda
