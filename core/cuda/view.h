#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "core/tensor.h"

namespace strata::cuda {

// A matrix in device memory, as kernels take it. Kernels receive memory only as View arguments: from their
// extents, and from whether T is const, the emulator knows what each launch reads and writes. An
// argument that holds Views ties them together in a member `views()`.
template <typename T>
struct View {
  T* data = nullptr;  // null: an optional operand that is left out
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;

  __host__ __device__ T* row(int64_t index) const { return data + index * stride; }
};

template <typename T, typename Byte>
View<T> view_of(const TensorView<Byte>& tensor) {
  if (tensor.empty()) return {};
  return {reinterpret_cast<T*>(tensor.data), tensor.rows, tensor.columns, tensor.stride};
}

}  // namespace strata::cuda
