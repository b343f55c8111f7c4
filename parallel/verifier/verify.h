#pragma once

// The verifier trusts no pass: it replays the finished programs. Each check throws an Error that names the
// program, the action and the fault.

#include <cstdint>
#include <vector>

#include "core/error.h"
#include "parallel/program.h"

namespace strata::inline parallel {

// The checks of one rank, which are the next eight.
void verify(const std::vector<Program>& programs, const RankPlan& rank_plan);

// Budgets hold, state has the same place in every program, and each read finds what was written to its
// buffer.
void verify_memory(const std::vector<Program>& programs, const Plan& plan);

// Whichever program follows which, actions that touch the same bytes cannot overlap unless both only read.
void verify_order(const std::vector<Program>& programs);

// A program that can start a step or end one takes each element of the rank's part of a checkpoint once, at
// its home, and after its last change.
void verify_snapshots(const Program& program, const RankPlan& rank_plan);

// Each action finds its buffers in the tier that it runs in, and each chunk or copy that it reads has the
// newest value. So has each home at the end. The next three may then take every copy for its original.
void verify_copies(const Program& program, const RankPlan& rank_plan);

// Each unit gets the activations of its own micro-batch, received in full, and weights that are whole and
// updated. Each shard is updated once.
void verify_flow(const Program& program, const RankPlan& rank_plan);

// Each use of a group by each of the rank's micro-batches reaches its gradient exactly once, and passes each
// reduction once, before the gradient is measured or sent. An update finds the gradient of the step before.
// Just the reductions that the plan says are compressed, and they have memory to work in.
void verify_gradients(const Program& program, const RankPlan& rank_plan);

// Each of the rank's micro-batches passes each of its units once, and the reported loss and norm are the sums
// of all their terms on all ranks.
void verify_results(const Program& program, const RankPlan& rank_plan);

// On a GPU each collective waits for the one issued before it to start, on any stream. Through that, no
// block's own collectives wait for the end of a reduce-scatter that was issued since the call before.
void verify_launches(const Program& program, const RankPlan& rank_plan);

// One thing that a rank does which concerns the others. It is plain bytes, so that it can be sent.
struct CommEvent {
  enum class Kind : int32_t { collective, send, receive, measure };

  Kind kind = Kind::collective;
  int32_t party = 0;    // the ProcessGroup, the peer, or the measured group
  int32_t program = 0;  // a ProgramKind
  int32_t action = 0;
  uint64_t digest = 0;  // of all that both ends must agree on
  Range elements;
  int64_t subject = -1;  // of a message: the group whose state it carries, if any
};

// In the order of issue.
using CommTrace = std::vector<CommEvent>;

CommTrace comm_trace_of(const std::vector<Program>& programs, const RankPlan& rank_plan);

// The check of all ranks together, given each one's trace. Transfers pair up, the members of a process group
// make the same collectives, and the norm counts each element once. No rank waits for ever, even if sends are
// not buffered and each rank's calls must end in the order it issues them.
void verify_communication(const std::vector<CommTrace>& traces, const Plan& plan);

// The same check, shared out. Each rank summarizes its own trace, and a join of all summaries, in any order,
// is about as large as those of one replica. It proves nothing faulty, and all but a few uneven plans that
// are sound.
std::string summarize_communication(const CommTrace& trace, const RankPlan& rank_plan);
std::string join_summaries(std::string_view some, std::string_view others);
bool proves_communication(std::string_view summary);

template <typename... Args>
Error program_fault(const Program& program, fmt::format_string<Args...> fault, Args&&... args) {
  return Error("The {} program is faulty: {}. Please report this.", to_text(program.kind),
               fmt::format(fault, std::forward<Args>(args)...));
}

template <typename... Args>
Error program_fault(const Program& program, const Action& action, fmt::format_string<Args...> fault,
                    Args&&... args) {
  return program_fault(program, "action {} ({}) {}", &action - program.actions.data(), to_text(action),
                       fmt::format(fault, std::forward<Args>(args)...));
}

}  // namespace strata::inline parallel
