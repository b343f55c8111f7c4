#include "engine/run/optimizer.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace strata {

double learning_rate(const Job::Optimizer& optimizer, int64_t step, int64_t total_steps) {
  const int64_t warmup = optimizer.warmup_steps;
  if (step <= warmup) return optimizer.lr * static_cast<double>(step) / static_cast<double>(warmup);

  int64_t last_at_peak = warmup;
  if (optimizer.schedule == RateSchedule::constant) last_at_peak = total_steps;
  if (optimizer.schedule == RateSchedule::wsd)
    last_at_peak = std::max(warmup, total_steps - decay_steps(optimizer, total_steps));
  if (step <= last_at_peak) return optimizer.lr;

  const double done =
      static_cast<double>(step - last_at_peak) / static_cast<double>(total_steps - last_at_peak);
  const double left =
      optimizer.schedule == RateSchedule::cosine ? (1 + std::cos(std::numbers::pi * done)) / 2 : 1 - done;
  return optimizer.min_lr + (optimizer.lr - optimizer.min_lr) * left;
}

int64_t decay_steps(const Job::Optimizer& optimizer, int64_t total_steps) {
  return optimizer.decay_steps.value_or(divide_up(total_steps, 10));
}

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
