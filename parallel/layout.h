#pragma once

// Who computes, and who stores.

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/order.h"
#include "core/unit_cost.h"

namespace strata::inline parallel {

// Ranks that run the same units. Each `tensor` of them in a row are a replica. A rank is in one stage.
struct Stage {
  std::vector<int> ranks = {0};
  int tensor = 1;
  std::vector<int64_t> batch_shares = {1};  // for each replica: its ratio of the micro-batches

  // Each `shard_group` replicas in a row cut one copy of the state among them, in the ratios of their ranks'
  // state_shares. Those repeat from one such group to the next.
  int shard_group = 1;
  std::vector<int64_t> state_shares = {1};

  // Each `expert` replicas in a row divide the experts. One of that and shard_group divides the other.
  int expert = 1;

  // Those replicas work in step, so their batch_shares are even. These, one for each replica of the stage,
  // are the ratios of their micro-batches' sizes and of their experts; empty: even. All stages have the same.
  std::vector<int64_t> expert_shares;

  int replicas() const { return static_cast<int>(ranks.size()) / tensor; }
  int copies() const { return replicas() / shard_group; }
  int expert_span() const {
    return std::max(shard_group, expert);
  }  // the replicas that hold the experts once
  const std::vector<int64_t>& shares_of_batch() const {
    return expert_shares.empty() ? batch_shares : expert_shares;
  }
  int rank_at(int replica, int tensor_index) const { return ranks[replica * tensor + tensor_index]; }
};

// Units [first_unit, end_unit).
struct Segment {
  int first_unit = 0;
  int end_unit = 0;
};

struct Layout {
  std::vector<Stage> stages = {Stage()};
  std::vector<Segment> segments;  // in the model's order, and dealt to the stages in rotation
  Order order = Order::one_f_one_b;
  int wave = 1;                  // the most micro-batches of a replica in a wave, in an order that has waves
  bool splits_sequence = false;  // ranks of a replica hold only their own tokens between sublayers
  bool is_listed = false;  // the job gives each stage, so their work may follow the speed of their cards

  // Optimizer state is always cut within a shard group. ZeRO-2 adds the first of these, and ZeRO-3 both.
  bool shards_gradients = false;
  bool shards_weights = false;

  // Round-robin order only, in which stage r is rank r. See round_robin/rotation.h.
  int backward_segments = 0;  // the last of `segments`, which cut the model again from its end
  std::vector<int> owners;    // of each parameter group

  bool rotates() const { return order == Order::round_robin; }
  bool has_waves() const { return order == Order::layer_major || rotates(); }
  int stage_count() const { return static_cast<int>(stages.size()); }
  int segment_count() const { return static_cast<int>(segments.size()); }
  int stage_of(int segment) const { return segment % stage_count(); }
  int rank_count() const;
};

// Whether a tied embedding's backward passes wait for the end of a Plan::tie_period. Otherwise its two uses
// have separate sums, or the sum is reduced after each wave.
inline bool delays_tied_gradient(const Layout& layout) {
  return layout.stage_count() == 1 && !layout.rotates() &&
         !(layout.shards_gradients && layout.stages.front().shard_group > 1);
}

// In the next three, `units` are the embedding, the blocks and the head, and each stage has `virtual_stages`
// segments.

// Each segment needs a unit, so a stage needs this many blocks.
int fewest_blocks(int stage, int stages, int virtual_stages);

// How many blocks each stage takes, so that the costliest stage costs least. There are enough blocks.
std::vector<int> balance_stages(const std::vector<UnitCost>& units, int stages, int virtual_stages);

// Cuts each stage's blocks into segments, as evenly as their costs allow.
std::vector<Segment> cut_segments(const std::vector<UnitCost>& units, const std::vector<int>& stage_blocks,
                                  int virtual_stages);

// The replica that takes each micro-batch: always the one that would be done with it first.
std::vector<int> deal_micro_batches(const Stage& stage, int micro_batches);

// How many of a step's sequences each micro-batch takes. None takes more of fewer.
std::vector<int64_t> cut_batch(const Layout& layout, int64_t sequences, int micro_batches);

// The fewest micro-batches of at most `most` sequences that do for that.
int64_t fewest_micro_batches(const Layout& layout, int64_t sequences, int64_t most);

}  // namespace strata::inline parallel
