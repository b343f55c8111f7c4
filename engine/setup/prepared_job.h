#pragma once

#include <memory>
#include <optional>

#include "engine/observer.h"
#include "engine/ranks.h"
#include "engine/run/engine.h"
#include "engine/setup/earlier_choices.h"
#include "engine/setup/samples.h"

namespace strata {

// The start-up that all commands share: Job -> layout -> device -> Plan -> verified programs. It reads no
// weights, and reports each thing it settles. All ranks make the same calls.
class PreparedJob {
 public:
  // `job` has its batch settled. Keeps references to `inputs`, `environment` and `ranks`.
  PreparedJob(Job job, Purpose purpose, const ModelInputs& inputs, const Environment& environment,
              Ranks& ranks, const EarlierRun& earlier = {});
  PreparedJob(const PreparedJob&) = delete;
  PreparedJob& operator=(const PreparedJob&) = delete;

  const Job& job() const { return job_; }  // with what was `auto` filled in
  const CompiledPlan& plan() const { return plan_; }
  Device& device() const { return *device_; }

  // The same, but `auto` again where the ranks differ.
  Job job_of_all_ranks() const;

  std::optional<InitialWeights> open_weights() const;

  // Allocates the arenas and fills them from `weights`, or at random. The engine must not outlive this.
  std::unique_ptr<Engine> start(const std::optional<InitialWeights>& weights) const;
  std::unique_ptr<Engine> start_blank() const { return start_with({}); }  // for Engine::restore

 private:
  std::unique_ptr<Engine> start_with(const ReadParameter& initial) const;
  void settle_device();
  void settle_plan(Purpose purpose, const Layout& layout, const EarlierRun& earlier);
  void record_choices();

  Job job_;
  const ModelInputs& inputs_;
  const Environment& environment_;
  Ranks& ranks_;
  Model model_;  // this rank's share
  std::unique_ptr<Device> own_device_;
  Device* device_;
  StoreOptions store_;
  CompiledPlan plan_;
  std::optional<Teams> teams_;
};

}  // namespace strata
