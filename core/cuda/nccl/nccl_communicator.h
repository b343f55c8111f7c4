#pragma once

#include <memory>

#include "core/communicator.h"
#include "core/cuda/context.h"
#include "core/cuda/failure.h"

namespace strata::cuda {

// NCCL starts a thread for each call of a non-blocking communicator, but only such a one is meant to be
// aborted in the middle of a call.
enum class NcclMode : uint8_t { non_blocking, blocking };

// Returns once a first collective has given the right answer. `failure` is the device's.
std::unique_ptr<Communicator> connect_with_nccl(Device& device, const Gpu& gpu, Failure& failure,
                                                std::unique_ptr<RankGroup> group, NcclMode mode);

}  // namespace strata::cuda
