#pragma once

#include <memory>
#include <optional>

#include "core/ranks.h"
#include "engine/observer.h"
#include "engine/run/engine.h"
#include "engine/setup/open_device.h"
#include "engine/setup/samples.h"
#include "planner/plan_job.h"

namespace strata::engine {

// What an earlier start of a training job has left.
struct EarlierRun {
  const checkpoint::Manifest* checkpoint = nullptr;  // that this one goes on from
  int64_t shared_memory_bytes = 0;                   // of its checkpoints on this host
  const planner::Cluster* measured = nullptr;        // if it has ended to be planned again, for these speeds
};

// The start-up that all commands share: Job -> device -> Plan -> verified programs. It reads no weights, and
// reports each thing it settles. All ranks make the same calls.
class PreparedJob {
 public:
  // `job` has its sequence length and its batch settled. Keeps references to `inputs`, `environment` and
  // `ranks`.
  PreparedJob(const Job& job, Purpose purpose, const ModelInputs& inputs, const Environment& environment,
              Ranks& ranks, const EarlierRun& earlier = {});
  PreparedJob(const PreparedJob&) = delete;
  PreparedJob& operator=(const PreparedJob&) = delete;

  const Job& job() const { return job_; }  // a record of the run: the job with what each `auto` came to
  const planner::CompiledPlan& plan() const { return plan_; }
  Device& device() const { return device_.device(); }
  planner::Machines& machines() const { return device_.machines(); }
  const planner::PlannedJob& planned() const { return *planned_; }
  bool was_searched() const {
    return was_searched_;
  }  // whether the machines' speeds have a say in the job's plan

  // The same, but `auto` again where the ranks differ.
  Job job_of_all_ranks() const;

  // Refuses a job that these machines could not train, with a message that starts with `name`.
  void check_could_plan(const Job& job, const std::string& name) const;

  std::optional<InitialWeights> open_weights() const;

  // Allocates the arenas and fills them from `weights`, or at random. The engine must not outlive this.
  std::unique_ptr<Engine> start(const std::optional<InitialWeights>& weights) const;
  std::unique_ptr<Engine> start_blank() const { return start_with({}, {}); }  // for Engine::restore

  // The first rank gets the simulated seconds of a step. Nothing for a job that is too small to be worth a
  // profile.
  std::optional<double> predict_step();

 private:
  std::unique_ptr<Engine> start_with(const models::ReadParameter& initial,
                                     const models::ReadQuantized& quantized) const;
  void connect(const RankPlan& draft);
  void keep_earlier_plan(const Job& job, const EarlierRun& earlier);
  void compare_with_best(planner::PlannedJob& kept);
  Job with_plan(Job job, const planner::PlannedJob& planned) const;
  void record_tiers();

  const ModelInputs& inputs_;
  const Environment& environment_;
  Ranks& ranks_;
  mutable RankDevice device_;
  std::unique_ptr<planner::PlannedJob> planned_;
  bool was_searched_ = false;
  Job job_;
  Model model_;  // this rank's share
  planner::CompiledPlan plan_;
  std::optional<ProcessGroups> process_groups_;
};

}  // namespace strata::engine
