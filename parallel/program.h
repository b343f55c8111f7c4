#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "core/tier.h"
#include "parallel/plan.h"

namespace strata {

// What a buffer holds, or what it is to the action that binds it.
enum class Role : uint8_t {
  // State.
  weights,
  master,
  first_moment,
  second_moment,
  gradient,
  constants,
  scratch,
  transfer,
  // A micro-batch's way through a unit.
  host_batch,
  batch,
  input,
  output,
  d_output,
  d_input,
  kept,
  cheap,
  pending,
  workspace,
  // Results.
  loss,
  square_norm,
  logits,
  // The ends of a copy.
  source,
  target,
};

using BufferId = int;
constexpr BufferId kNoBuffer = -1;

struct Buffer {
  Role role = Role::workspace;
  Tier tier = Tier::device;
  int64_t bytes = 0;
  int owner = -1;  // the group or unit, if it has one
  int micro_batch = -1;
  bool persistent = false;  // has one place in all programs, and holds a value before the first
  int64_t offset = -1;      // in its tier's arena
};

enum class Access : uint8_t {
  read,
  write,   // ignores what was there
  update,  // reads and writes, as adding to a sum does
};

struct Binding {
  Role role = Role::workspace;
  BufferId buffer = kNoBuffer;
  Access access = Access::read;
};

enum class ActionKind : uint8_t {
  stage,  // lays a micro-batch out in host memory
  load,   // copies from the host to the device
  store,  // and back
  forward,
  forward_backward,  // of a unit that fuses them
  recompute,         // kept and cheap activations, from the input
  restore_cheap,
  backward_input,
  backward_weights,
  measure,  // adds a group's squared gradient norm to the total
  update,   // applies the previous step's gradient to a group
  report,   // hands the results to the caller
};

enum class ProgramKind : uint8_t {
  first_step,   // no update is pending
  steady_step,  // also applies the previous step's update, unit by unit
  drain,        // only applies the pending update
  evaluate,
  predict,
};

// An action of one of the job's programs.
struct ActionRef {
  int program = 0;
  int action = 0;

  bool operator==(const ActionRef&) const = default;
};

struct Action {
  ActionKind kind = ActionKind::forward;
  StreamKind stream = StreamKind::compute;
  int unit = -1;
  int group = -1;
  int micro_batch = -1;
  std::vector<Binding> bindings;  // those of a unit's groups are in the unit's order

  // Each waits for the latest run of that action, which may belong to an earlier step or may never have been.
  std::vector<ActionRef> waits;
  bool signals = false;  // some action waits for this one

  bool runs_unit() const { return unit >= 0; }
  bool computes_gradients() const {
    return kind == ActionKind::forward_backward || kind == ActionKind::backward_input ||
           kind == ActionKind::backward_weights;
  }
};

// The persistent buffers. They have the same numbers in every program of a job.
struct State {
  struct Group {
    BufferId weights = kNoBuffer;
    BufferId master = kNoBuffer;  // the same as `weights` where those are fp32, or are not trained
    BufferId first_moment = kNoBuffer;
    BufferId second_moment = kNoBuffer;
    BufferId gradient = kNoBuffer;
  };
  std::vector<Group> groups;
  BufferId constants = kNoBuffer;
  BufferId scratch = kNoBuffer;
  BufferId transfer = kNoBuffer;
};

// Actions are issued in this order, and each stream runs its own in this order.
struct Program {
  ProgramKind kind = ProgramKind::first_step;
  State state;
  std::vector<Buffer> buffers;
  std::vector<Action> actions;

  // Gives kNoBuffer for an empty one.
  BufferId add(const Buffer& buffer) {
    if (buffer.bytes == 0) return kNoBuffer;
    buffers.push_back(buffer);
    return static_cast<BufferId>(buffers.size()) - 1;
  }
};

// Leaves out kNoBuffer.
inline void bind(Action& action, Role role, BufferId buffer, Access access) {
  if (buffer != kNoBuffer) action.bindings.push_back({role, buffer, access});
}

// The size of each tier's arena.
TierBytes arena_bytes(const std::vector<Program>& programs);

std::string to_text(const Buffer& buffer);
std::string to_text(const Action& action);
std::string to_text(ProgramKind kind);
std::string to_text(const Program& program);

}  // namespace strata
