#include "core/cuda/kernels/kernels.h"
#include "core/error.h"

namespace strata::cuda {

void run(const ops::GatedDelta& op, const LaunchContext& /*context*/) {
  throw Error("CUDA has no {} kernel.", name_of(op));
}

void run(const ops::GatedDeltaBackward& op, const LaunchContext& /*context*/) {
  throw Error("CUDA has no {} kernel.", name_of(op));
}

void preload_gated_delta() {}

}  // namespace strata::cuda
