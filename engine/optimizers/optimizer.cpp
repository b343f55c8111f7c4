#include "engine/optimizers/optimizer.h"

namespace strata::engine {

std::unique_ptr<Optimizer> make_optimizer(const Job::Optimizer& keys) {
  return make_adamw(keys);
}

}  // namespace strata::engine
