#pragma once

#include <functional>
#include <optional>

#include "engine/observer.h"
#include "engine/run/engine.h"
#include "engine/setup/samples.h"

namespace strata::engine {

// One pass over held-out data, unless `gives_up` says so before some batch.
std::optional<Evaluation> evaluate_on(Engine& engine, Samples& samples, int64_t global_batch,
                                      const std::function<bool()>& gives_up = {});

}  // namespace strata::engine
