#include "core/cuda/kernels/kernels.h"
#include "core/error.h"

namespace strata::cuda {

void run(const ops::Convolution& op, const LaunchContext& /*context*/) {
  throw Error("CUDA has no {} kernel.", name_of(op));
}

void run(const ops::ConvolutionBackward& op, const LaunchContext& /*context*/) {
  throw Error("CUDA has no {} kernel.", name_of(op));
}

void preload_convolution() {}

}  // namespace strata::cuda
