#include "core/cuda/nccl/nccl_communicator.h"

namespace strata::cuda {

std::unique_ptr<Communicator> connect_with_nccl(Device& /*device*/, const Gpu& /*gpu*/, Failure& /*failure*/,
                                                std::unique_ptr<RankGroup> /*group*/, NcclMode /*mode*/) {
  throw InputError(
      "This build of Strata cannot use several GPUs, since nccl.h was missing. Install NCCL 2.27.3 or newer "
      "with its "
      "headers (libnccl-dev), or set NCCL_HOME, and build again.");
}

}  // namespace strata::cuda
