#pragma once

#include <memory>
#include <optional>

#include "engine/observer.h"
#include "engine/run/engine.h"
#include "engine/setup/inputs.h"

namespace strata {

// The start-up that all commands share: Job -> device -> Plan -> verified programs. It reads no weights, and
// reports each thing it settles.
class PreparedJob {
 public:
  // Keeps a reference to `inputs`.
  PreparedJob(Job job, Purpose purpose, const ModelInputs& inputs, const Environment& environment,
              Reporter& reporter);
  PreparedJob(const PreparedJob&) = delete;
  PreparedJob& operator=(const PreparedJob&) = delete;

  const Job& job() const { return job_; }  // with what was `auto` filled in
  const CompiledPlan& plan() const { return plan_; }

  // Allocates the arenas and fills them from `weights`, or at random. The engine must not outlive this.
  std::unique_ptr<Engine> start(const std::optional<WeightReader>& weights) const;

 private:
  Job job_;
  const Model& model_;
  std::unique_ptr<Device> own_device_;
  Device* device_;
  CompiledPlan plan_;
};

// One pass over held-out data.
Evaluation evaluate_on(Engine& engine, Samples& samples, int64_t global_batch);

}  // namespace strata
