#include <cmath>

#include "engine/optimizers/optimizer.h"

namespace strata::engine {
namespace {

class AdamW final : public Optimizer {
 public:
  explicit AdamW(const Job::Optimizer& keys) : keys_(keys) {}

  OptimizerState state() const override { return adamw_state(keys_.state); }

  void update(const Update& update, const UpdateOperands& operands,
              const std::function<void(const Op&)>& launch) const override {
    const auto [beta1, beta2] = keys_.betas;
    const auto count = static_cast<double>(update.number);
    launch(ops::AdamW{
        .coefficients = {.gradient_scale = static_cast<float>(update.gradient_scale),
                         .one_minus_beta1 = static_cast<float>(1 - beta1),
                         .beta2 = static_cast<float>(beta2),
                         .one_minus_beta2 = static_cast<float>(1 - beta2),
                         .decay = static_cast<float>(1 - update.rate * keys_.weight_decay),
                         .step_size = static_cast<float>(update.rate / (1 - std::pow(beta1, count))),
                         .inverse_sqrt_correction2 =
                             static_cast<float>(1 / std::sqrt(1 - std::pow(beta2, count))),
                         .epsilon = static_cast<float>(keys_.eps)},
        .decayed_elements = operands.decayed_elements,
        .rounding_key = operands.rounding_key,
        .first_element = operands.first_element,
        .gradient = operands.gradient,
        .master = operands.master,
        .m = operands.state[0],
        .v = operands.state[1],
        .working = operands.working});
  }

 private:
  Job::Optimizer keys_;
};

}  // namespace

std::unique_ptr<Optimizer> make_adamw(const Job::Optimizer& keys) {
  return std::make_unique<AdamW>(keys);
}

}  // namespace strata::engine
