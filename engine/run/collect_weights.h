#pragma once

#include <functional>

#include "engine/run/engine.h"

namespace strata::engine {

// Runs `use` on the first rank, with a function that reads any part of the master weights. The other ranks
// answer its requests meanwhile, so none ever holds more than a piece. All ranks call this.
void collect_weights(Engine& engine, RankGroup& ranks,
                     const std::function<void(const models::ReadParameter&)>& use);

}  // namespace strata::engine
