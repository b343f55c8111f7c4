#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/tier.h"
#include "parallel/rank_plan.h"

namespace strata::inline parallel {

// What a buffer holds, or what it is to the action that binds it.
enum class Role : uint8_t {
  // State.
  weights,
  master,
  optimizer,  // one of OptimizerState::tensors. An update binds them in that order
  gradient,
  constants,
  cache,  // of keys and values, in generation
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
  loads,  // of the experts
  logits,
  // The ends of a copy, a sum or a transfer.
  source,
  target,
};

constexpr int64_t kArenaAlignmentBytes = 4096;  // of every buffer

using BufferId = int;
constexpr BufferId kNoBuffer = -1;

// Whether a copy crosses from a training program into the next one that updates.
enum class Carry : uint8_t { none, in, out };

struct Buffer {
  Role role = Role::workspace;
  Tier tier = Tier::device;
  int64_t bytes = 0;
  int owner = -1;  // the group or unit, if it has one
  int micro_batch = -1;
  bool persistent = false;  // has one place in all programs, and holds a value before the first
  int64_t offset = -1;      // in its tier's arena
  DType dtype = DType::f32;
  int64_t origin = 0;  // where it starts in its group's slab or its [tokens, width] matrix, in elements

  // A buffer whose home is off the device takes no memory itself. Its value lies in chunks, which follow each
  // other in the program's list, and actions bind those or passing copies.
  BufferId first_chunk = kNoBuffer;
  int chunk_count = 0;
  BufferId copy_of = kNoBuffer;  // of a chunk or a passing copy: whose elements it holds
  std::optional<Pool> pool;      // whose slots it takes one of, if one is free
  Carry carry = Carry::none;
  int slot = -1;  // of one that is carried

  bool shared = false;  // with the host's other ranks. Such buffers come first in the host's arena

  bool is_chunked() const { return chunk_count > 0; }
  bool is_state() const { return role <= Role::gradient; }
  Range elements() const { return {origin, elements_in(dtype, bytes)}; }

  // In its tier's arena. The parts of an activation shift with the number of tokens, so each counts as the
  // whole.
  Range bytes_of(const std::optional<Range>& part) const {
    if (!part || !is_state()) return {offset, bytes};
    const Range inside = overlap(*part, elements()).from(origin);
    return {offset + bytes_for(dtype, inside.first), bytes_for(dtype, inside.count)};
  }
};

inline Buffer part_of_group(Role role, int group, DType dtype, Range range) {
  return {.role = role,
          .bytes = bytes_for(dtype, range.count),
          .owner = group,
          .dtype = dtype,
          .origin = range.first};
}

enum class Access : uint8_t {
  read,
  write,   // ignores what was there
  update,  // reads and writes, as adding to a sum does
};

struct Binding {
  Role role = Role::workspace;
  BufferId buffer = kNoBuffer;
  Access access = Access::read;
  std::optional<Range> part;  // of Buffer::elements, if not all
  int peer = -1;              // in an exchange: the rank at the other end
};

enum class ActionKind : uint8_t {
  stage,    // lays a micro-batch out in host memory
  load,     // copies from the host to the device
  store,    // and back
  read,     // from the NVMe store to the host
  write,    // and back
  convert,  // between dtypes, on the device
  forward,
  forward_backward,  // of a unit that fuses them
  recompute,         // kept and cheap activations, from the input
  restore_cheap,
  backward_input,
  backward_weights,
  clear,       // fills with zeros
  clear_gaps,  // only the parts of a group's slab that no unit writes
  add,         // target += source
  gather,
  reduce_scatter,
  all_reduce,
  compressed_reduce_scatter,  // these two send Plan::transport between nodes, and work in State::staging
  compressed_all_reduce,
  exchange,  // sends each source, and receives each target
  fence,     // a barrier, which orders the ranks' uses of the shared buffers that it binds
  measure,   // takes a group's squared gradient norm
  update,    // applies the previous step's gradient to a group's shard, or to a chunk of it
  snapshot,  // writes state to a checkpoint, if the run is given one
  report,    // hands the results to the caller
};

enum class ProgramKind : uint8_t {
  first_step,   // no update is pending
  steady_step,  // also applies the previous step's update, unit by unit
  drain,        // only applies the pending update
  evaluate,
  predict,
};

inline bool trains(ProgramKind kind) {
  return kind == ProgramKind::first_step || kind == ProgramKind::steady_step;
}

inline bool updates(ProgramKind kind) {
  return kind == ProgramKind::steady_step || kind == ProgramKind::drain;
}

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
  int piece = 0;                              // of UnitCost::pieces
  std::optional<ProcessGroup> process_group;  // whom it communicates with, apart from a unit's collectives
  int visit = -1;                             // of a unit's action: as in Task
  int reduction = 0;                          // of a compressed one: how many of its group's come before it
  int64_t time = 0;                           // of a unit's action: its task's end
  std::vector<Binding> bindings;

  // Each waits for the latest run of that action, which may belong to an earlier step or may never have been.
  std::vector<ActionRef> waits;
  bool signals = false;  // some action waits for this one

  // The first binding in this role, or null.
  const Binding* find(Role role) const;

  bool runs_unit() const { return unit >= 0; }
  bool moves() const { return kind >= ActionKind::load && kind <= ActionKind::convert; }
  bool scatters() const {
    return kind == ActionKind::reduce_scatter || kind == ActionKind::compressed_reduce_scatter;
  }
  bool sums_copies() const {
    return kind == ActionKind::all_reduce || kind == ActionKind::compressed_all_reduce;
  }
  bool is_compressed() const {
    return kind == ActionKind::compressed_reduce_scatter || kind == ActionKind::compressed_all_reduce;
  }
  bool is_idle() const { return runs_unit() && micro_batch < 0; }
  bool reads_weights() const { return runs_unit() && kind != ActionKind::backward_weights; }
  bool needs(const GroupCost& cost) const {  // one of its unit's groups
    return !cost.spec.holds_experts() || (cost.spec.piece == piece && kind != ActionKind::restore_cheap &&
                                          kind != ActionKind::backward_weights);
  }
  // Whether it is the first of the calls for a unit's pieces, or the only one.
  bool opens(const UnitCost& cost) const {
    return kind == ActionKind::restore_cheap ||
           piece == (kind == ActionKind::backward_input ? cost.pieces - 1 : 0);
  }
  bool adds_loads(const UnitCost& cost) const {
    return cost.routes && kind == ActionKind::forward && piece == 0;
  }
  bool computes_gradient_of(const GroupCost& cost) const {
    const ActionKind own =
        cost.spec.falls_out_of_input ? ActionKind::backward_input : ActionKind::backward_weights;
    return !cost.spec.frozen && needs(cost) && (kind == ActionKind::forward_backward || kind == own);
  }
};

// What a unit queues in this action.
inline const std::vector<Work>& calls_of(const UnitWork& whole, const Action& action) {
  const UnitWork& work = whole.pieces.empty() ? whole : whole.pieces[action.piece];
  const ActionKind kind = action.kind;
  if (kind == ActionKind::recompute) return work.recompute;
  if (kind == ActionKind::restore_cheap) return work.restore_cheap;
  if (kind == ActionKind::backward_input) return work.backward_input;
  return kind == ActionKind::backward_weights ? work.backward_weights : work.forward;
}

// The persistent buffers, or kNoBuffer where the rank holds nothing. They have the same numbers in every
// program of a job.
struct State {
  struct Group {
    BufferId weights = kNoBuffer;
    BufferId master = kNoBuffer;  // the same as `weights` unless updates need an fp32 copy of those
    std::vector<BufferId> optimizer;
    BufferId gradient = kNoBuffer;

    // What an update changes, and a checkpoint holds.
    std::vector<BufferId> saved() const {
      std::vector<BufferId> all = optimizer;
      all.insert(all.begin(), master);
      return all;
    }
  };
  std::vector<Group> groups;
  BufferId constants = kNoBuffer;
  BufferId cache = kNoBuffer;  // the blocks', one after another
  BufferId scratch = kNoBuffer;
  BufferId staging = kNoBuffer;  // of compressed sums, which all run on one stream
  BufferId transfer = kNoBuffer;
  BufferId disk_cache = kNoBuffer;  // two slots on the host, for reaching the NVMe tier outside programs
};

// Each stream runs its own actions in this order, and an action depends only on earlier ones.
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

  // The buffers that hold one's value between programs: its chunks, or itself.
  Range homes_of(BufferId id) const {
    if (id == kNoBuffer) return {};
    return buffers[id].is_chunked() ? Range{buffers[id].first_chunk, buffers[id].chunk_count} : Range{id, 1};
  }

  Range part_of(const Binding& binding) const {
    return binding.part.value_or(buffers[binding.buffer].elements());
  }

  int64_t bytes_of(const Binding& binding) const {
    return bytes_for(buffers[binding.buffer].dtype, part_of(binding).count);
  }

  // The buffer that this one stands for, which may be itself.
  BufferId original(BufferId id) const { return buffers[id].copy_of == kNoBuffer ? id : buffers[id].copy_of; }

  // The action's binding in this role of one group's buffer, or null.
  const Binding* find(const Action& action, Role role, int group) const;
};

inline Action collective_action(ActionKind kind, ProcessGroup process_group, int group = -1) {
  return {.kind = kind, .stream = stream_of(process_group), .group = group, .process_group = process_group};
}

// These two leave out what is empty.
inline void bind(Action& action, Role role, BufferId buffer, Access access, std::optional<Range> part = {}) {
  if (buffer != kNoBuffer && !(part && part->empty()))
    action.bindings.push_back({role, buffer, access, part});
}

inline void bind_message(Action& exchange, BufferId buffer, Range part, int peer, bool sends) {
  if (part.empty()) return;
  exchange.bindings.push_back(
      {sends ? Role::source : Role::target, buffer, sends ? Access::read : Access::write, part, peer});
}

// The size of each tier's arena, without what is shared.
TierBytes arena_bytes(std::span<const Program> programs);

// How much of the start of the host's arena lies once for all its ranks.
int64_t shared_bytes(const Program& program);

// The arenas, and on the first rank what is shared: so over all ranks each byte counts once.
TierBytes charged_bytes(std::span<const Program> programs, int rank);

std::string_view name_of(ActionKind kind);
std::string_view name_of(StreamKind kind);
std::string to_text(const Buffer& buffer);
std::string to_text(const Action& action);
std::string to_text(ProgramKind kind);
std::string to_text(const Program& program);

struct TimedAction {
  const Action* action = nullptr;
  double start_seconds = 0, seconds = 0;
};

// A Chrome trace has a process for each rank, and a thread for each of its streams.
std::string trace_of_rank(int rank, const std::string& title, std::span<const TimedAction> actions);
std::string join_traces(const std::vector<std::string>& of_ranks);

}  // namespace strata::inline parallel
