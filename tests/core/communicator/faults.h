#pragma once

#include <string_view>

#include "core/communicator.h"

namespace strata {

// Makes one of three ranks misbehave. What follows should be an Error on some rank.
void plant_fault(std::string_view name, Device& device, RankGroup& ranks, Communicator& communicator,
                 Stream& stream, Tensor memory);

}  // namespace strata
