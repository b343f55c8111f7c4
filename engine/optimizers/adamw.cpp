#include <cmath>

#include "engine/optimizers/decay.h"
#include "engine/optimizers/optimizer.h"

namespace strata::engine {
namespace {

ops::AdamW slice_of(ops::AdamW op, Range part, int64_t decayed_elements) {
  op.decayed_elements = decayed_elements;
  op.first_element += part.first;
  op.gradient = op.gradient.slice_columns(part);
  for (Tensor* tensor : {&op.master, &op.m, &op.v, &op.working}) {
    if (!tensor->empty()) *tensor = tensor->slice_columns(part);
  }
  return op;
}

// A kernel decays only its first elements, so each decayed run starts another. But none can start inside a
// block of 8-bit moments. There the master weights are fp32, and a scaling beforehand gives the same bits.
void launch_in_runs(const ops::AdamW& whole, std::span<const Range> decayed,
                    const std::function<void(const Op&)>& launch) {
  const int64_t elements = whole.master.columns, block = block_elements(whole.m.dtype);
  Range next;  // the start of the next kernel, and what it decays
  const auto launch_up_to = [&](int64_t end) {
    if (end > next.first) launch(slice_of(whole, {next.first, end - next.first}, next.count));
  };
  for (const Range& in_slab : decayed) {
    const Range run = overlap(in_slab.from(whole.first_element), {0, elements});
    if (run.empty()) continue;
    const int64_t border = std::min(round_up(run.first, block), run.end());
    if (border > run.first)
      launch(ops::Scale{whole.coefficients.decay, whole.master.slice_columns(run.first, border - run.first)});
    if (border == run.end()) continue;
    launch_up_to(border);
    next = {border, run.end() - border};
  }
  launch_up_to(elements);
}

class AdamW final : public Optimizer {
 public:
  explicit AdamW(const Job::Optimizer& keys) : keys_(keys) {}

  OptimizerState state() const override { return adamw_state(keys_.state); }

  std::vector<std::vector<Range>> decayed_runs(const Model& model) const override {
    return engine::decayed_runs(model, keys_.no_decay);
  }

  void update(const Update& update, const UpdateOperands& operands,
              const std::function<void(const Op&)>& launch) const override {
    const auto [beta1, beta2] = keys_.betas;
    const auto count = static_cast<double>(update.number);
    const ops::AdamW whole = {
        .coefficients = {.gradient_scale = static_cast<float>(update.gradient_scale),
                         .one_minus_beta1 = static_cast<float>(1 - beta1),
                         .beta2 = static_cast<float>(beta2),
                         .one_minus_beta2 = static_cast<float>(1 - beta2),
                         .decay = static_cast<float>(1 - update.rate * keys_.weight_decay),
                         .step_size = static_cast<float>(update.rate / (1 - std::pow(beta1, count))),
                         .inverse_sqrt_correction2 =
                             static_cast<float>(1 / std::sqrt(1 - std::pow(beta2, count))),
                         .epsilon = static_cast<float>(keys_.eps)},
        .rounding_key = operands.rounding_key,
        .first_element = operands.first_element,
        .gradient = operands.gradient,
        .master = operands.master,
        .m = operands.state[0],
        .v = operands.state[1],
        .working = operands.working};
    launch_in_runs(whole, operands.decayed, launch);
  }

 private:
  Job::Optimizer keys_;
};

}  // namespace

std::unique_ptr<Optimizer> make_adamw(const Job::Optimizer& keys) {
  return std::make_unique<AdamW>(keys);
}

}  // namespace strata::engine
