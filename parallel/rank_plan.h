#pragma once

// A plan as one rank sees it.

#include <cstdint>
#include <numeric>
#include <vector>

#include "core/range.h"
#include "parallel/plan.h"

namespace strata::inline parallel {

// The sets of ranks that a rank communicates with. It belongs to one of each.
enum class ProcessGroup : uint8_t {
  world,
  stage,
  tensor,     // its replica
  shard,      // those who have the other shards of its slabs, or share its weights
  replicate,  // those who have the same shards

  // With expert parallelism.
  expert,        // those who divide the experts with it, and exchange tokens
  expert_shard,  // for the experts' groups, in place of the two above
  expert_replicate,

  // The ranks of `shard` and `expert_shard` again, on a stream of their own; see RankPlan::gather_group.
  gather,
  expert_gather,
};
constexpr int kProcessGroupCount = 10;

// A process group's calls must not overlap, so each keeps to one stream.
StreamKind stream_of(ProcessGroup process_group);

// Of a unit's collectives. Along `data` that is only the ranks with the same shards.
inline ProcessGroup process_group_of(Axis axis) {
  if (axis == Axis::expert) return ProcessGroup::expert;
  return axis == Axis::tensor ? ProcessGroup::tensor : ProcessGroup::replicate;
}

// The process group of the rank at this place of a stage, as places too. It is not the world.
struct Places {
  int first = 0, step = 1, count = 1;

  int at(int member) const { return first + member * step; }
};
Places places_of(ProcessGroup process_group, const Stage& stage, int place);

// Who shards a group, and who has copies of a shard.
ProcessGroup sharers_of(const GroupSpec& spec, const Stage& stage);
ProcessGroup copies_of(const GroupSpec& spec, const Stage& stage);

// What a rank holds of one parameter group. Ranges count the elements of its slab.
struct Placement {
  int64_t elements = 0;            // of the slab; 0 if the rank's stage does not use the group
  std::vector<int64_t> shards;     // the size of each sharer's
  Range shard;                     // its own
  Range weights, gradient;         // what it keeps of these: the shard, or the whole slab
  bool gathers_weights = false;    // for each visit of a unit, instead of keeping them whole
  bool scatters_gradient = false;  // likewise
  bool shares_weights = false;     // they lie once on the host, and only the rank with the shard writes them
  ProcessGroup sharers = ProcessGroup::shard;
  ProcessGroup copies = ProcessGroup::replicate;  // whose gradients of the shard add up to the true one
  bool has_copies = false;
  int copy = 0;    // its place in that process group
  Range measured;  // the part of the shard that it counts in the norm
  Range saved;     // and that it writes to checkpoints
  Range restored;  // and reads from them, which a borrower of a tied matrix does too

  bool frozen = false;  // it has only weights, and each stage loads its own

  // A matrix that two stages share belongs to the first. The other borrows it, and has no optimizer state.
  enum class Tie : uint8_t { none, lends, borrows } tie = Tie::none;

  bool sharded() const { return shards.size() > 1; }
  Range written_weights() const { return shares_weights ? shard : weights; }
  bool updates() const { return !frozen && tie != Tie::borrows && !shard.empty(); }
};

// Cuts fall on multiples of so many elements, which keeps kernels aligned and blocks whole.
inline int64_t granule_of(const GroupSpec& spec, const OptimizerState& state) {
  return std::lcm(std::lcm(16, spec.format.value_or(Format()).block), state.block_in(spec));
}

constexpr int64_t kPageElements =
    2048;  // in floats of any size, so that a checkpoint is written straight from memory

// Where a slab is cut among the sharers of the rank at this place of its stage: from 0 to its size, padding
// included.
std::vector<int64_t> slab_cuts(const Stage& stage, int place, const GroupCost& group,
                               const OptimizerState& state);

// Which elements of the whole tied matrix a slab starts with.
Range tied_elements(const Stage& stage, int tensor_index, const ModelCost& model);

class RankPlan {
 public:
  // Keeps a reference to `plan`.
  RankPlan(const Plan& plan, int rank);

  const Plan& plan() const { return plan_; }
  const Layout& layout() const { return plan_.layout; }
  const Stage& stage() const { return layout().stages[stage_number_]; }
  const ModelCost& model() const { return plan_.models[stage_number_]; }

  int rank() const { return stage().rank_at(replica_, tensor_index_); }
  int stage_number() const { return stage_number_; }
  int replica() const { return replica_; }
  int tensor_index() const { return tensor_index_; }
  int expert_index() const { return replica_ % stage().expert; }
  int place() const { return replica_ * stage().tensor + tensor_index_; }  // in its stage

  bool runs(int unit) const { return runs_[unit]; }
  const Placement& placement(int group) const { return placements_[group]; }
  Range own_tied_elements() const { return tied_elements(stage(), tensor_index_, model()); }

  // Whether its blocks compute on the side stream during their collectives.
  bool overlaps() const { return plan_.overlaps && (stage().tensor > 1 || stage().expert > 1); }

  // Who gathers weights. NCCL starts a rank's kernels in the order of their issue, on any communicator. So a
  // gather that queued behind a reduce-scatter would hold up the next block's own collectives until that
  // ended.
  ProcessGroup gather_group(ProcessGroup sharers) const {
    if (!overlaps() || !layout().shards_weights) return sharers;
    return sharers == ProcessGroup::shard ? ProcessGroup::gather : ProcessGroup::expert_gather;
  }

  // Whether sums over the process group compress this group's gradient, or that of any group. Those that are
  // too small to shard stay exact.
  bool compresses(int group, ProcessGroup process_group) const;
  bool compresses(ProcessGroup process_group) const;

  // The device memory in which compressed sums work: the same on all ranks of a stage, and 0 if this one has
  // none of those.
  int64_t staging_bytes() const;

  // Whether any program of the plan may call it.
  bool uses(ProcessGroup process_group) const;

  // About the size of its file in a checkpoint.
  int64_t saved_bytes() const;

  // In the order of their shards or parts.
  std::vector<int> members(ProcessGroup process_group) const;

 private:
  const Plan& plan_;
  int stage_number_ = -1;
  int replica_ = 0;
  int tensor_index_ = 0;
  std::vector<bool> runs_;
  std::vector<Placement> placements_;
};

}  // namespace strata::inline parallel
