#pragma once

// The order of compute on every stage, on one clock.
//
// The replicas of a stage move in *turns*: runs of micro-batches in which none of them has two. All ranks of
// a stage go through the same tasks, busy or not, so they meet in the same collectives. Transfers between
// stages are placed by the clock. So every rank's communication follows one order of the whole job, and none
// can wait for another in a cycle. The clock is an estimate, and an error in it costs only speed.

#include <cstdint>
#include <vector>

#include "parallel/plan.h"

namespace strata::inline parallel {

enum class Pass : uint8_t { forward, backward, backward_input, backward_weights };

// One pass of one turn through one segment.
struct Task {
  Pass pass = Pass::forward;
  int segment = 0;
  int turn = 0;
  int visit = 0;  // tasks of one visit follow each other, and share a gathering of the segment's weights
  int64_t end_time = 0;
};

// Cuts of the micro-batches into runs.
class Runs {
 public:
  // Puts the next micro-batch in a new run, or in the last one.
  void add(bool starts_run);

  int count() const { return static_cast<int>(firsts_.size()); }
  int first(int run) const { return firsts_[run]; }
  int end(int run) const { return run + 1 < count() ? firsts_[run + 1] : static_cast<int>(runs_.size()); }
  int run_of(int micro_batch) const { return runs_[micro_batch]; }

 private:
  std::vector<int> firsts_, runs_;
};

struct Schedule {
  struct Stage {
    std::vector<int> replica_of;  // each micro-batch
    Runs turns;
    std::vector<Task> tasks;

    // -1 if the replica has none in this turn.
    int micro_batch_of(int turn, int replica) const;
  };
  std::vector<Stage> stages;

  // By segment and micro-batch: when its output, and its input's gradient, are ready.
  std::vector<std::vector<int64_t>> forward_end, backward_end;
};

// Of a pipeline. Without `trains` there are only forward passes.
Schedule schedule_stages(const Plan& plan, bool trains);

// Cuts each stage's turns and lists its tasks, in the layout's order. The micro-batches are dealt already,
// and the tasks get no times.
void order_tasks(const Plan& plan, std::vector<Schedule::Stage>& stages);

}  // namespace strata::inline parallel
