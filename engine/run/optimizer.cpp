#include "engine/run/optimizer.h"

#include <algorithm>
#include <cmath>

namespace strata {

ops::AdamWCoefficients adamw_coefficients(const Job::Optimizer& optimizer, double rate, double gradient_norm,
                                          int64_t update_number) {
  const auto [beta1, beta2] = optimizer.betas;
  const auto count = static_cast<double>(update_number);
  const double clip =
      optimizer.clip_norm > 0 ? std::min(1.0, optimizer.clip_norm / (gradient_norm + 1e-6)) : 1;
  return {.gradient_scale = static_cast<float>(clip),
          .one_minus_beta1 = static_cast<float>(1 - beta1),
          .beta2 = static_cast<float>(beta2),
          .one_minus_beta2 = static_cast<float>(1 - beta2),
          .decay = static_cast<float>(1 - rate * optimizer.weight_decay),
          .step_size = static_cast<float>(rate / (1 - std::pow(beta1, count))),
          .inverse_sqrt_correction2 = static_cast<float>(1 / std::sqrt(1 - std::pow(beta2, count))),
          .epsilon = static_cast<float>(optimizer.eps)};
}

}  // namespace strata
