// The suite on NVIDIA's own NCCL, with one rank.

#include "core/cuda/plugin_loader.h"
#include "tests/core/communicator/ranks.h"

namespace strata {

std::vector<std::string> back_end_names() {
  return {"Gpu"};
}

std::unique_ptr<Device> open_device_under_test() {
  return has_nvidia_driver() ? open_cuda_device({}) : nullptr;
}

RankGroup& ranks_under_test() {
  static const std::unique_ptr<RankGroup> ranks = lone_rank(120);
  return *ranks;
}

}  // namespace strata
