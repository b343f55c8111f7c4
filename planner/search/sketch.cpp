#include "planner/search/sketch.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/tensor.h"

namespace strata::planner {
namespace {

// What offloading adds to a simulation for each block: for its update, and in each wave if its weights and
// gradient move too.
constexpr double kActionsOfUpdate = 8, kActionsOfWave = 16;

constexpr double kSparingFullness = 0.96, kOffloadingFullness = 0.97;
// Of compute and the traffic beside it, the shorter hides behind the longer but for this part.
constexpr double kExposedTraffic = 0.12;

double elements_of(const ModelCost& model, const UnitCost& unit, DType dtype) {
  double elements = 0;
  for (const int group : unit.groups) elements += model.groups[group].size_in(dtype);
  return elements;
}

// In 1F1B order a stage is ahead of the next by a turn of whichever has more replicas.
std::vector<double> turns_ahead_in(const Shape& shape) {
  std::vector<double> turns(shape.stages.size());
  for (int64_t number = std::ssize(turns) - 1, ahead = 0, behind = 0; number >= 0; --number) {
    const int64_t replicas = shape.stages[number].replicas();
    const int64_t own = divide_up(ahead + std::max(replicas, std::exchange(behind, replicas)), replicas);
    ahead = own * replicas;
    turns[number] = static_cast<double>(own);
  }
  return turns;
}

}  // namespace

Sketch::Sketch(RoughCosts& costs, const Candidate& candidate, std::span<const double> memory_ratios)
    : costs_(costs),
      problem_(costs.problem()),
      candidate_(candidate),
      settings_(candidate.settings),
      shape_(costs.shape(candidate.shape)),
      tiers_(problem_.tiers_for(settings_)),
      count_(static_cast<int>(shape_.stages.size())),
      links_(costs.links_of(candidate.shape, candidate.settings)),
      turns_ahead_(turns_ahead_in(shape_)) {
  count_micro_batches();
  for (int number = 0; number < count_; ++number) stages_.push_back(describe_stage(number));
  for (size_t number = 0; number < memory_ratios.size(); ++number)
    stages_[number].memory_ratio = memory_ratios[number];
}

double Sketch::Stage::dense_elements(int layers) const {
  const double leading = std::min<double>(leading_blocks, layers);
  return end_elements + model->leading_elements * leading + model->block_elements * (layers - leading);
}

double Sketch::Stage::expert_elements(int layers) const {
  return model->expert_elements * std::max(layers - leading_blocks, 0.0);
}

bool Sketch::shares_state_freely() const {
  return problem_.given.stages.empty() && !shape_.is_even && settings_.zero > 0 && settings_.shard_group == 0;
}

std::vector<double> Sketch::room_for_state(int number) const {
  const Stage& stage = stages_[number];
  const int layers = candidate_.stages[number].layers;
  std::vector<double> left;
  left.reserve(stages_[number].bands.size());
  for (const Band& band : stages_[number].bands)
    left.push_back(
        std::max(0.0, band.room / stage.memory_ratio - band.activations.at(layers) -
                          stage.dense.whole.all() * stage.dense_elements(layers) -
                          stage.experts.whole.all() * band.experts * stage.expert_elements(layers)));
  return left;
}

int64_t Sketch::sum_over_replicas(int number, const std::vector<int64_t>& shares) const {
  int64_t sum = 0;
  for (size_t band = 0; band < shares.size(); ++band)
    sum += shares[band] * shape_.stages[number].bands[band].replicas;
  return sum;
}

// As the engine does: enough for every replica to have its share.
void Sketch::count_micro_batches() {
  int64_t multiple = 1;
  for (int number = 0; number < count_; ++number) {
    const std::vector<int64_t>& shares = candidate_.stages[number].batch_shares;
    int64_t divisor = 0;
    for (const int64_t share : shares) divisor = std::gcd(divisor, share);
    multiple = std::min(problem_.sequences, std::lcm(multiple, sum_over_replicas(number, shares) / divisor));
  }
  micro_batches_ =
      std::min(problem_.sequences, round_up(divide_up(problem_.sequences, settings_.micro_batch), multiple));
}

// How many micro-batches' activations a block holds at once.
double Sketch::in_flight(int number, int64_t turns) const {
  const int segments = std::max(settings_.virtual_stages, 1);
  const double ahead = turns_ahead_[number];
  const double most = settings_.order == Order::layer_major   ? settings_.wave
                      : settings_.order == Order::zero_bubble ? ahead + number
                      : settings_.order == Order::interleaved
                          ? (2.0 * (count_ - 1 - number) + (segments - 1) * count_ + 1) / segments
                          : ahead;
  return std::min(most, static_cast<double>(turns));
}

Line Sketch::activation_bytes(const SizedModel& model, int number, int64_t turns, Recompute recompute) const {
  if (turns == 0) return {};
  const UnitCost& block = model.mean_block;
  const auto output = static_cast<double>(block.output_bytes), kept = static_cast<double>(block.kept_bytes),
             cheap = static_cast<double>(block.cheap_bytes),
             pending = static_cast<double>(block.pending_bytes);
  const auto saved = static_cast<double>(saved_bytes(block, recompute));
  const double held = in_flight(number, turns);
  const double deferred = settings_.order == Order::zero_bubble ? std::min<double>(number + 1, held) : 0;
  const double passing =
      2 * output + kept + cheap + pending + static_cast<double>(block.workspace_bytes) - saved;
  const double head = number == count_ - 1 ? static_cast<double>(model.cost.units.back().workspace_bytes) : 0;
  const double waiting = settings_.order == Order::layer_major ? held : 1;
  return {std::max(passing, head) + (1 + waiting) * output,
          (held - std::max(deferred - 1, 0.0)) * saved + std::max(deferred - 1, 0.0) * (output + cheap) +
              deferred * pending};
}

Sketch::Parameters Sketch::describe_parameters(double trained_part, int sharers) const {
  Parameters own;
  const int zero = sharers > 1 ? settings_.zero : 0;
  (zero >= 3 ? own.sharded : own.whole).weights = static_cast<double>(size_of(problem_.dtype));
  (zero >= 2 ? own.sharded : own.whole).gradients = trained_part * sizeof(float);
  (zero >= 1 ? own.sharded : own.whole).optimizer = trained_part * problem_.optimizer.bytes(problem_.dtype);
  return own;
}

Sketch::Stage Sketch::describe_stage(int number) const {
  const Shape::Stage& arranged = shape_.stages[number];
  const SizedModel& sized =
      problem_.sized({arranged.tensor, settings_.sequence, settings_.expert}, settings_.micro_batch);
  const ModelCost& model = sized.cost;
  const bool is_first = number == 0, is_last = number == count_ - 1;
  const double embedding = is_first ? elements_of(model, model.units.front(), problem_.dtype) : 0;
  const double head = is_last ? elements_of(model, model.units.back(), problem_.dtype) : 0;
  const bool has_segments = settings_.order == Order::interleaved || settings_.order == Order::layer_major;
  const double leading_part = has_segments ? 1.0 / count_ : is_first ? 1 : 0;
  Stage stage = {
      .model = &sized,
      .end_elements = model.tied_group >= 0 ? std::max(embedding, head) : embedding + head,
      .leading_blocks = leading_part * sized.leading_blocks,
      .dense = describe_parameters(problem_.trained_part, links_[number].sharer_count),
      .experts = describe_parameters(problem_.trained_part_of_experts, links_[number].expert_sharer_count),
      .output_bytes = static_cast<double>(sized.mean_block.output_bytes)};
  stage.dense.passing_elements = std::max(embedding, head) + 2 * sized.block_elements;
  // A layer's, and two pieces of its neighbours'.
  stage.experts.passing_elements = sized.expert_elements * std::min(2.0, 1 + 2.0 / sized.mean_block.pieces);
  stage.saved_bytes = static_cast<double>(saved_bytes(sized.mean_block, settings_.recompute));

  const std::vector<int64_t>& shares = candidate_.stages[number].batch_shares;
  const int64_t all_shares = sum_over_replicas(number, shares),
                size = divide_up(problem_.sequences, micro_batches_);
  const double filled = static_cast<double>(problem_.sequences) / static_cast<double>(size * micro_batches_);
  for (size_t index = 0; index < shares.size(); ++index) {
    const Shape::Band& own = arranged.bands[index];
    Band& band = stage.bands.emplace_back(Band{&problem_.workers[own.worker], own.replicas});
    band.turns = divide_up(micro_batches_ * shares[index], all_shares);
    const Line turn = turn_seconds_of(own, number, size);
    const double part = band.turns > 1 ? std::ceil(filled * static_cast<double>(band.turns * size)) /
                                             static_cast<double>(band.turns * size)
                                       : 1;
    band.turn_seconds = {turn.fixed * part, turn.each * part};
    const Line activations = activation_bytes(sized, number, band.turns, settings_.recompute);
    for (int lighter = 0; lighter < static_cast<int>(settings_.recompute); ++lighter) {
      Settings other = settings_;
      other.recompute = static_cast<Recompute>(lighter);
      band.spared_seconds[lighter] =
          band.turn_seconds.each - part * costs_.turn_seconds(own, number, count_, other, size).each;
      band.spared_bytes[lighter] =
          activation_bytes(sized, number, band.turns, other.recompute).each - activations.each;
    }
    if (settings_.expert > 1)
      band.experts =
          static_cast<double>(shares[index] * arranged.replicas()) / static_cast<double>(all_shares);
    band.activations = activations;
    for (const Parameters* each : {&stage.dense, &stage.experts})
      band.activations.fixed += (each->sharded.weights + each->sharded.gradients) * each->passing_elements;
    find_room(band, own, arranged);
  }
  return stage;
}

void Sketch::find_room(Band& band, const Shape::Band& own, const Shape::Stage& stage) const {
  const Worker& worker = problem_.workers[own.smallest];
  const Surroundings around = {shape_.ranks, own.node_ranks,
                               count_,       static_cast<int>(stage.workers.size()),
                               stage.tensor, problem_.job.parallel.transport};
  const TierBytes budget = RankLimits::of_size(worker, communicators_of(settings_, around)).allowed;
  const int64_t on_host = budget[static_cast<int>(Tier::host)] / own.node_ranks;
  const int64_t on_card = budget[static_cast<int>(Tier::device)];
  band.room =
      std::max(1.0, static_cast<double>(worker.card->is_cpu() ? std::min(on_card, on_host) : on_card));
  band.node_ranks = own.node_ranks;
  band.host_room = static_cast<double>(on_host) - (worker.card->is_cpu() ? band.room : 0);
}

// A rank's part of the stage's sharded state. Before the shares are set, it follows the memory.
double Sketch::state_part(int number, size_t band, bool is_set) const {
  const std::vector<int64_t>& shares = candidate_.stages[number].state_shares;
  const int sharers = links_[number].sharer_count;
  const double copies = static_cast<double>(shape_.stages[number].replicas()) / sharers;
  if (is_set || !shares_state_freely())
    return copies * static_cast<double>(shares[band]) /
           static_cast<double>(sum_over_replicas(number, shares));
  double all = 0;
  for (const Band& each : stages_[number].bands) all += each.room * each.replicas;
  return stages_[number].bands[band].room / all;
}

double Sketch::turn_of(const Band& band, int number, int layers) const {
  const Spared spared = candidate_.stages[number].spared;
  return band.turn_seconds.at(layers) -
         spared.blocks * band.spared_seconds[static_cast<int>(spared.recompute)];
}

Spared Sketch::best_sparing(int number) const {
  const Stage& stage = stages_[number];
  const int layers = candidate_.stages[number].layers;
  Spared best;
  double most_seconds = 0;
  for (int lighter = 0; lighter < static_cast<int>(settings_.recompute); ++lighter) {
    double blocks = layers;
    for (size_t index = 0; index < stage.bands.size(); ++index) {
      const Band& band = stage.bands[index];
      const State state = state_of(number, index, layers, true);
      const double taken =
          band.activations.at(layers) +
          (state.all() - (tiers_.optimizer == Tier::device ? 0 : state.optimizer)) / stage.memory_ratio;
      if (band.turns > 0)
        blocks = std::min(blocks, std::floor((kSparingFullness * band.room / stage.memory_ratio - taken) /
                                             band.spared_bytes[lighter]));
    }
    if (const double seconds = blocks * stage.bands.front().spared_seconds[lighter]; seconds > most_seconds) {
      most_seconds = seconds;
      best = {static_cast<int>(blocks), static_cast<Recompute>(lighter)};
    }
  }
  return best;
}

Sketch::State Sketch::state_of(int number, size_t band, int layers, bool shares_are_set) const {
  const Stage& stage = stages_[number];
  const double part = stage.dense.sharded.all() > 0 ? state_part(number, band, shares_are_set) : 0;
  const double part_of_experts = std::min(1.0, part * settings_.expert);
  const double dense = stage.memory_ratio * stage.dense_elements(layers),
               experts = stage.memory_ratio * stage.bands[band].experts * stage.expert_elements(layers);
  const auto bytes = [&](double State::*kind) {
    return dense * (stage.dense.whole.*kind + part * stage.dense.sharded.*kind) +
           experts * (stage.experts.whole.*kind + part_of_experts * stage.experts.sharded.*kind);
  };
  return {bytes(&State::weights), bytes(&State::gradients), bytes(&State::optimizer)};
}

// As fill_tiers does it: optimizer state leaves first, then activations, gradients and weights. Each kind
// that has begun to leave needs room for what is on its way.
Sketch::Spill Sketch::spill_of(const Stage& stage, const Band& band, const State& state, double bytes,
                               int layers) const {
  Spill spill;
  double excess = bytes - kOffloadingFullness * band.room;
  const auto take = [&](const Auto<Tier>& key, double all, double passing) {
    if (key == Tier::device || (!key && excess <= 0)) return 0.0;
    const double moved = key ? all : std::min(all, excess + passing);
    excess += passing - moved;
    return moved;
  };
  spill.state.optimizer = take(tiers_.optimizer, state.optimizer, 0);
  spill.activations = take(tiers_.activations, band.activations.each * layers, 2 * stage.saved_bytes);
  const auto passing = [&](double State::*kind) {
    const double part = spill.streams_experts ? 3.0 / (stage.model->mean_block.pieces + 2) : 1;
    return stage.dense.whole.*kind * stage.dense.passing_elements +
           part * stage.experts.whole.*kind * stage.experts.passing_elements;
  };
  spill.streams_experts = stage.model->mean_block.pieces > 1 &&
                          band.activations.fixed + passing(&State::weights) + passing(&State::gradients) >
                              kOffloadingFullness * band.room;
  spill.state.gradients = take(tiers_.gradients, state.gradients, passing(&State::gradients));
  spill.state.weights = take(tiers_.weights, state.weights, passing(&State::weights));
  spill.unplaced = std::max(excess, 0.0);
  if (band.worker->group->nvme.read_rate == 0)
    spill.unplaced += std::max(spill.state.all() + spill.activations - band.host_room, 0.0);
  return spill;
}

// Weights come for both passes of each wave, gradients come and go with each, and activations with each turn.
// The update has only the first wave's forward pass to hide behind.
double Sketch::with_traffic(double compute, const Stage& stage, const Band& band, const State& state,
                            const Spill& spill, int number) const {
  const Card& card = *band.worker->card;
  const NodeGroup& node = *band.worker->group;
  const double host_rate = node.host_rate / band.node_ranks,
               link_rate = card.is_cpu() ? card.memory_rate / 2 : card.pcie_rate;
  const auto waves = static_cast<double>(divide_up(std::max<int64_t>(band.turns, 1), settings_.wave));
  const auto turns = static_cast<double>(band.turns);
  const double flowing =
      settings_.order == Order::layer_major ? 1 + stage.output_bytes / stage.saved_bytes : 1;
  const double activations =
      turns > 0 ? flowing * spill.activations * turns / in_flight(number, band.turns) : 0;
  // Experts that stream come for each call, recomputation included.
  const double visits = spill.streams_experts ? turns : waves,
               passes = spill.streams_experts && settings_.recompute == Recompute::full ? 3 : 2;
  const double down = activations + visits * spill.state.gradients;
  const double up = down - spill.state.gradients + passes * visits * spill.state.weights;
  double moving = std::max(std::max(up, down) / link_rate, (up + down) / host_rate);

  const double updated = state.optimizer > 0 ? spill.state.optimizer / state.optimizer : 0;
  double updating = (2 * spill.state.optimizer + updated * state.optimizer) / host_rate;
  const double on_disk = spill.state.all() + spill.activations - band.host_room;
  if (on_disk > 0 && node.nvme.read_rate > 0) {
    const double seconds_of_byte = band.node_ranks * (1 / node.nvme.read_rate + 1 / node.nvme.write_rate);
    const double once = std::min(on_disk, spill.state.optimizer),
                 others = spill.state.all() + spill.activations - spill.state.optimizer;
    updating = std::max(updating, 0.8 * once * seconds_of_byte);
    if (on_disk > once)
      moving = std::max(moving, (on_disk - once) / others * (up + down) / 2 * seconds_of_byte);
  }
  const double hiding = compute / waves / (settings_.recompute == Recompute::full ? 4 : 3);
  const auto overlapped = [](double a, double b) {
    return std::max(a, b) + kExposedTraffic * std::min(a, b);
  };
  return overlapped(compute, moving) + overlapped(hiding, updating) - hiding;
}

Sketch::Load Sketch::load_of(int number, int layers, bool shares_are_set) const {
  const Stage& stage = stages_[number];
  const Spared spared = shares_are_set ? candidate_.stages[number].spared : Spared();
  Load load;
  for (size_t index = 0; index < stage.bands.size(); ++index) {
    const Band& band = stage.bands[index];
    const State state = state_of(number, index, layers, shares_are_set);
    const double bytes =
        state.all() +
        stage.memory_ratio * (band.activations.at(layers) +
                              spared.blocks * band.spared_bytes[static_cast<int>(spared.recompute)]);
    double seconds = static_cast<double>(band.turns) * turn_of(band, number, layers) +
                     3 * state.optimizer / band.worker->card->memory_rate;
    double unplaced = bytes - band.room, resident = bytes;
    if (settings_.offloads()) {
      const Spill spill = spill_of(stage, band, state, bytes, layers);
      resident -= spill.state.all() + spill.activations;
      if (spill.state.all() > spill.state.optimizer) load.reach = std::max(load.reach, Offloading::state);
      if (spill.activations > 0) load.reach = Offloading::all;
      if (spill.state.all() + spill.activations > 0) {
        seconds = with_traffic(seconds, stage, band, state, spill, number);
        load.actions += layers * (kActionsOfUpdate * stage.model->mean_block.pieces +
                                  (spill.activations > 0 ? 2 * kActionsOfWave : 0));
      }
      unplaced = spill.unplaced;
    }
    load.unplaced = std::max(load.unplaced, unplaced / band.room);
    load.seconds = std::max(load.seconds, seconds);
    if (bytes / band.room <= load.fullness) continue;
    load.fullness = bytes / band.room;
    load.bytes = resident;
    load.worker = shape_.stages[number].bands[index].smallest;
  }
  return load;
}

// What the stage's collectives on state add to its compute.
double Sketch::exposed_seconds(int number, double compute, int64_t turns) const {
  const StageLinks& links = links_[number];
  const int layers = candidate_.stages[number].layers;
  const Stage& stage = stages_[number];
  const double units = layers + 1;
  const auto weight = static_cast<double>(size_of(problem_.dtype));
  const auto waves = static_cast<double>(divide_up(turns, settings_.wave));
  const double reductions = settings_.zero >= 2 ? waves : 1, gathers = settings_.zero >= 3 ? 2 * waves : 1;
  double reducing = 0, gathering = 0;
  const auto add = [&](double elements, double trained_part, double groups, const CollectiveCost& sharers,
                       const CollectiveCost& copies, int sharer_count) {
    const auto pass = [&](const CollectiveCost& members, double bytes) {
      return bytes * members.per_byte + groups * members.latency;
    };
    const auto sum = [&](const CollectiveCost& members, double gradients) {
      return 4 * gradients * members.per_summed_byte + groups * members.latency;
    };
    const double trained = trained_part * elements;
    reducing += reductions * sum(sharers, trained) + 2 * sum(copies, trained / sharer_count);
    gathering += gathers * pass(sharers, weight * (settings_.zero >= 3 ? elements : trained));
  };
  add(stage.dense_elements(layers), problem_.trained_part, units, links.sharers, links.copies,
      links.sharer_count);
  add(stage.expert_elements(layers), problem_.trained_part_of_experts,
      layers * stage.model->mean_block.pieces, links.expert_sharers, links.expert_copies,
      links.expert_sharer_count);

  const double backward = 2 * compute / 3 * reductions / waves,
               forward = compute / 3 * (settings_.zero >= 3 ? 1 : 1 / waves);
  const double in_backward = reducing + (settings_.zero >= 3 ? gathering / 2 : 0),
               in_forward = gathering + reducing - in_backward;
  const bool hides =
      problem_.cluster.software.overlap && !stages_[number].bands.front().worker->card->is_cpu();
  if (!hides) return reducing + gathering;
  return std::max(in_backward - backward, in_backward / units) +
         std::max(in_forward - forward, in_forward / units);
}

Estimate Sketch::estimate() const {
  Estimate estimate;
  const auto segments = static_cast<double>(settings_.virtual_stages);
  double slowest = 0, busiest = 0, all_turns = 0, longest_turn = 0, all_hops = 0, longest_hop = 0,
         exposed = 0;
  int64_t most_turns = 1;
  for (int number = 0; number < count_; ++number) {
    const int layers = candidate_.stages[number].layers;
    const Load load = load_of(number, layers, true);
    double turn = 0, speed = 0;
    int64_t turns = 1;
    for (size_t index = 0; index < stages_[number].bands.size(); ++index) {
      const Band& band = stages_[number].bands[index];
      if (band.turns > 0) turn = std::max(turn, turn_of(band, number, layers));
      turns = std::max(turns, band.turns);
      speed += band.replicas /
               turn_seconds_of(shape_.stages[number].bands[index], number, settings_.micro_batch).at(layers);
      estimate.actions += std::min(static_cast<double>(band.turns + 2), 4.0 * count_ + 8) * (layers + 1) *
                          stages_[number].model->mean_block.pieces *
                          (3 + (settings_.zero >= 2 ? 4.0 / settings_.wave : 0));
    }
    estimate.actions += load.actions;
    estimate.least_seconds =
        std::max(estimate.least_seconds, static_cast<double>(problem_.sequences) /
                                             static_cast<double>(settings_.micro_batch) / speed);
    estimate.reach = std::max(estimate.reach, load.reach);
    estimate.stage_bytes.push_back(load.bytes);
    estimate.fullest_workers.push_back(load.worker);
    estimate.fullness = std::max(estimate.fullness, load.fullness);
    estimate.unplaced = std::max(estimate.unplaced, load.unplaced);
    exposed = std::max(exposed, exposed_seconds(number, load.seconds, turns));
    const bool passes_on = count_ > 1 && (number + 1 < count_ || segments > 1);
    const double hop =
        passes_on ? stages_[number].output_bytes * links_[number].next.per_byte + links_[number].next.latency
                  : 0;
    // In layer-major order all stages go forward at once, so only that pass hides its transfers.
    const double hops = hop * segments * static_cast<double>(turns), forward = load.seconds / 3;
    slowest = std::max({slowest, load.seconds, hops});
    if (settings_.order == Order::layer_major)
      slowest = std::max(slowest, std::max(forward, hops) + std::max(2 * forward, hops));
    busiest = std::max({busiest, turn * static_cast<double>(turns), hops});
    all_turns += turn;
    longest_turn = std::max(longest_turn, turn);
    all_hops += hop;
    longest_hop = std::max(longest_hop, hop);
    most_turns = std::max(most_turns, turns);
  }

  const auto turns = static_cast<double>(most_turns),
             waves = static_cast<double>(divide_up(most_turns, settings_.wave));
  const double fill = (all_turns - longest_turn) / segments + 2 * all_hops;
  // A stage that waits for its offloaded state does so while the others fill the pipeline.
  double seconds = std::max(busiest + fill, slowest) + longest_hop * turns * std::max(1.0, segments / 2);
  if (settings_.order == Order::zero_bubble)
    seconds -= (all_turns - longest_turn) * (most_turns >= count_ ? 0.6 : 0.3);
  if (settings_.order == Order::layer_major) seconds = slowest + waves * fill;
  const double rounds = settings_.order == Order::layer_major ? waves : 1;
  seconds = std::max(seconds, rounds * (all_turns + 2 * all_hops * segments));
  estimate.seconds = seconds + exposed;
  return estimate;
}

}  // namespace strata::planner
