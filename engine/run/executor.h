#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "engine/run/batch_layout.h"
#include "engine/run/operands.h"
#include "engine/run/teams.h"
#include "engine/setup/make_plan.h"

namespace strata {

// What differs from one run of a program to the next.
struct Arguments {
  std::span<const Sequence> sequences;  // of all ranks: spread over the micro-batches, in order
  float loss_scale = 1;
  ops::AdamWCoefficients update;
};

// What the program reported, of these.
struct Results {
  double loss_sum = 0;
  double square_norm = 0;
  std::span<const float> logits;  // valid until the next run
};

// Is told just before and after each action is queued on a stream.
class ActionWatcher {
 public:
  virtual ~ActionWatcher() = default;
  virtual void starts(const Action& action, Stream& stream) = 0;
  virtual void ends(const Action& action, Stream& stream) = 0;
};

// Issues programs to the device's streams. It knows what each kind of action does, and nothing of why.
class Executor {
 public:
  // Keeps references to all five.
  Executor(Device& device, const Model& model, const CompiledPlan& plan, const Memory& memory,
           const Teams& teams);

  // Returns once the program's results are in. Other work may still be queued.
  Results run(ProgramKind kind, const Arguments& arguments);

  // Waits for all queued work, and lends the compute stream for work outside programs. Synchronize that
  // before the next run.
  Stream& idle_stream();

  void set_watcher(ActionWatcher* watcher) { watcher_ = watcher; }  // or null

 private:
  Stream& stream(StreamKind kind) { return *streams_[static_cast<int>(kind)]; }
  Communicator& team_of(const Action& action) const { return teams_[action.team.value()]; }

  void await(const Action& action);
  void issue(const Operands& operands, const Arguments& arguments, Results& results);
  void exchange(const Operands& operands);
  UnitContext bind_unit(const Operands& operands, const Arguments& arguments);

  const Model& model_;
  const CompiledPlan& plan_;
  const Memory& memory_;
  const Teams& teams_;
  Seat seat_;
  ActionWatcher* watcher_ = nullptr;
  BatchLayout layout_;
  std::vector<BatchLayout::Counts> counts_;                   // for each micro-batch
  std::vector<std::vector<std::unique_ptr<Event>>> signals_;  // by program and action; null unless it signals
  std::array<std::unique_ptr<Stream>, kStreamCount> streams_;  // null unless a program uses it
};

}  // namespace strata
