#pragma once

#include <functional>
#include <memory>
#include <span>

#include "core/ops.h"
#include "core/optimizer_state.h"
#include "job/job.h"
#include "models/model.h"

namespace strata::engine {

// The same for all groups in a step.
struct Update {
  int64_t number = 0;  // from 1, and without skipped steps
  double rate = 0;
  double gradient_scale = 1;  // clips it

  // For the groups that count tokens.
  int64_t tokens = 0;  // of its step
  double router_bias_rate = 0;
};

// A run of one group's elements, on the device or on the host. Each tensor is [n].
struct UpdateOperands {
  ConstTensor gradient;  // fp32 or bf16
  Tensor master;
  std::span<const Tensor> state;   // as OptimizerState::tensors lists them
  Tensor working;                  // empty if those are the master weights
  std::span<const Range> decayed;  // of the whole slab, as Optimizer::decayed_runs gave them
  int64_t first_element = 0;       // in the group's slab
  uint64_t rounding_key = 0;       // a new one for each slab and step
};

// It declares its state, and the engine shards, offloads, saves and restores that.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  virtual OptimizerState state() const = 0;

  // For each of the model's groups.
  virtual std::vector<std::vector<Range>> decayed_runs(const Model& model) const = 0;

  // Queues the kernels. An element's result must not depend on how its slab is cut into runs, which divide no
  // block of the state.
  virtual void update(const Update& update, const UpdateOperands& operands,
                      const std::function<void(const Op&)>& launch) const = 0;
};

std::unique_ptr<Optimizer> make_adamw(const Job::Optimizer& keys);

// The one that the job asks for.
inline std::unique_ptr<Optimizer> make_optimizer(const Job::Optimizer& keys) {
  return make_adamw(keys);
}

}  // namespace strata::engine
