#pragma once

// The passes that turn a plan into one rank's programs, in the order they run. Each is a pure function with
// one concern.

#include <vector>

#include "parallel/program.h"
#include "parallel/rank_plan.h"
#include "parallel/schedule.h"

namespace strata::inline parallel {

// Declares the persistent buffers.
Program add_state(Program program, const RankPlan& rank_plan);

// Spells the stage's tasks out as actions of units. A turn in which this replica has no micro-batch gets idle
// ones, so that later passes put collectives in the same places on all ranks of the stage.
Program order_compute(Program program, const RankPlan& rank_plan, const Schedule& schedule);

// Puts a tied embedding's backward passes off to the end of their Plan::tie_period.
Program add_tied_delay(Program program, const RankPlan& rank_plan);

// Puts a block's backward_weights on the side stream, after the next backward_input, during whose
// tensor-parallel collectives it then runs.
Program add_overlap(Program program, const RankPlan& rank_plan);

// Puts a unit's recomputation just before its backward pass.
Program add_recomputation(Program program, const RankPlan& rank_plan);

// Binds what flows between units, and from each unit's forward pass to its backward pass.
Program add_activations(Program program, const RankPlan& rank_plan);

// Sends and receives what flows between stages. Both ends do so at the time that it is ready.
Program add_stage_transfers(Program program, const RankPlan& rank_plan, const Schedule& schedule);

// Binds weights to the units that use them, and gathers sharded ones a unit ahead.
Program add_weights(Program program, const RankPlan& rank_plan);

// Binds gradients to the units that compute them, and sums each over the ranks as soon as it is complete.
Program add_gradients(Program program, const RankPlan& rank_plan);

// A matrix that two stages share goes out to the borrower after its update, and its gradient comes back.
Program add_tied_transfers(Program program, const RankPlan& rank_plan);

// Makes the reductions that cross nodes compressed ones, if the plan's transport is not fp32.
Program add_compression(Program program, const RankPlan& rank_plan);

// Puts each group's pending update just ahead of its first use. One that is not all on the device goes by
// chunks, beside compute.
Program add_updates(Program program, const RankPlan& rank_plan);

// Brings each micro-batch to the device while the one before it is computed.
Program add_batches(Program program, const RankPlan& rank_plan);

// Takes each gradient's norm, sums loss and norm over the ranks, and brings them or the logits to the host.
Program add_results(Program program, const RankPlan& rank_plan);

// Gives every buffer an offset. Buffers share bytes unless they are live at the same point of the program.
Program assign_buffers(Program program, const RankPlan& rank_plan);

// Idle actions have kept the lifetimes of a waiting rank's buffers as short as a busy one's.
Program drop_idle_turns(Program program);

// Reads the rank's part of a checkpoint where it lives, each piece as soon as the program has last written
// it. So only that piece's next update can wait.
Program add_snapshots(Program program, const RankPlan& rank_plan);

// Orders every two actions that touch the same bytes from different streams, across programs too.
std::vector<Program> add_waits(std::vector<Program> programs);

}  // namespace strata::inline parallel
