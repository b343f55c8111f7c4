#pragma once

#include <memory>

#include "core/communicator.h"
#include "core/cuda/context.h"
#include "core/cuda/failure.h"

namespace strata::cuda {

// Returns once a first collective has given the right answer. `failure` is the device's.
std::unique_ptr<Communicator> connect_with_nccl(Device& device, const Gpu& gpu, Failure& failure,
                                                std::unique_ptr<RankGroup> group);

}  // namespace strata::cuda
