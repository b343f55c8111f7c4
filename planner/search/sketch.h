#pragma once

// A candidate's time and memory, by formulas that take microseconds where a simulation takes milliseconds.
// They only decide what is simulated, and in which order: no figure that a user sees comes from them.

#include "planner/search/candidate.h"
#include "planner/search/rough_costs.h"

namespace strata::planner {

struct Estimate {
  double seconds = 0;
  double unplaced = 0;                  // as in Load, of the worst stage
  double least_seconds = 0;             // what compute alone takes, with perfect shares
  double fullness = 0;                  // of the fullest card, were nothing offloaded
  double actions = 0;                   // that a simulation would compile
  Offloading reach = Offloading::none;  // the least that allows what seems to leave the cards
  std::vector<double> stage_bytes;      // on the fullest card of each
  std::vector<int> fullest_workers;

  // One that seems not to fit may still, or have a neighbour that does.
  double penalized_seconds() const { return seconds * (unplaced > 0 ? 1.03 + 10 * unplaced : 1); }
};

class Sketch {
 public:
  struct Load {
    double seconds = 0;  // of the busiest replica
    double fullness = 0;
    double bytes = 0;  // on that card
    int worker = 0;
    Offloading reach = Offloading::none;
    double unplaced = 0;  // what neither fits nor can move, as a part of the card
    double actions = 0;   // that offloading adds to the programs
  };

  // Keeps references to the first two. The candidate has its batch shares; its layers and state shares may
  // still change. `memory_ratios` correct the bytes that it expects of each stage, or are empty.
  Sketch(RoughCosts& costs, const Candidate& candidate, std::span<const double> memory_ratios);

  // Whether the search chooses the state shares. Until they are set, they then follow the cards' memory.
  bool shares_state_freely() const;

  // Of a stage, were it to have these layers. Blocks are spared only once the shares are set.
  Load load_of(int number, int layers, bool shares_are_set) const;

  // What each band of the stage has left for sharded state.
  std::vector<double> room_for_state(int number) const;

  // The blocks of the stage that the memory left over spares most time.
  Spared best_sparing(int number) const;

  Estimate estimate() const;

 private:
  // Bytes of each kind of state.
  struct State {
    double weights = 0, gradients = 0, optimizer = 0;

    double all() const { return weights + gradients + optimizer; }
  };

  struct Band {
    const Worker* worker = nullptr;
    int replicas = 1;
    int64_t turns = 0;
    Line turn_seconds;  // of one micro-batch
    Line activations;   // in bytes, with the state that is gathered or reduced
    std::array<double, 2> spared_seconds = {},
                          spared_bytes = {};  // of a block with none or selective recomputation
    double room = 0;
    double host_room = 0;  // for what it offloads
    int node_ranks = 1;    // which share the host's memory and its disk
    double experts = 1;    // how many it has, over the mean of the replicas
  };

  // The experts, or all other parameters.
  struct Parameters {
    State whole, sharded;         // bytes for each element
    double passing_elements = 0;  // of the groups that are on their way at once
  };

  struct Stage {
    std::vector<Band> bands;
    const SizedModel* model = nullptr;
    double end_elements = 0;    // of the embedding and the head
    double leading_blocks = 0;  // those of the model's that it gets
    Parameters dense, experts;
    double output_bytes = 0;
    double saved_bytes = 0;  // by a block, of one micro-batch
    double memory_ratio = 1;

    double dense_elements(int layers) const;
    double expert_elements(int layers) const;
  };

  // What a card cannot hold.
  struct Spill {
    State state;
    double activations = 0;
    double unplaced = 0;  // since no offloading saves it
    bool streams_experts = false;
  };

  Line turn_seconds_of(const Shape::Band& band, int number, int64_t micro_batch) const {
    return costs_.turn_seconds(band, number, count_, settings_, micro_batch);
  }
  int64_t sum_over_replicas(int number, const std::vector<int64_t>& shares) const;
  void count_micro_batches();
  double in_flight(int number, int64_t turns) const;
  Line activation_bytes(const SizedModel& model, int number, int64_t turns, Recompute recompute) const;
  Parameters describe_parameters(double trained_part, int sharers) const;
  Stage describe_stage(int number) const;
  void find_room(Band& band, const Shape::Band& own, const Shape::Stage& stage) const;
  double state_part(int number, size_t band, bool is_set) const;
  State state_of(int number, size_t band, int layers, bool shares_are_set) const;
  Spill spill_of(const Stage& stage, const Band& band, const State& state, double bytes, int layers) const;
  double with_traffic(double compute, const Stage& stage, const Band& band, const State& state,
                      const Spill& spill, int number) const;
  double turn_of(const Band& band, int number, int layers) const;
  double exposed_seconds(int number, double compute, int64_t turns) const;

  RoughCosts& costs_;
  const Problem& problem_;
  const Candidate& candidate_;
  const Settings& settings_;
  const Shape& shape_;
  offload::TierWishes tiers_;
  int count_;
  const std::vector<StageLinks>& links_;
  std::vector<double> turns_ahead_;  // of each stage
  int64_t micro_batches_ = 1;
  std::vector<Stage> stages_;
};

}  // namespace strata::planner
