#include "planner/search/candidate.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <set>

#include "core/tensor.h"
#include "planner/keys/batch_sizes.h"

namespace strata::planner {
namespace {

// Beyond these, a block moves only to the next stage or the one before.
constexpr size_t kMostStagesToPair = 6;
constexpr int64_t kMostStateShare = 64;

template <typename T>
std::vector<T> given_or(const std::optional<T>& given, std::vector<T> values) {
  return given ? std::vector{*given} : std::move(values);
}

int most_of(const Shape& shape, const auto& property) {
  int most = 0;
  for (const Shape::Stage& stage : shape.stages) most = std::max(most, property(stage));
  return most;
}

// What the busiest replica gets with even shares.
int64_t sequences_of_replica(const Problem& problem, const Shape& shape) {
  return most_of(shape, [&](const auto& stage) {
    return static_cast<int>(divide_up(problem.sequences, stage.replicas()));
  });
}

// And with shares that follow the cards' speeds, where the shape allows those.
int64_t sequences_of_fastest(const Problem& problem, const Shape& shape) {
  if (shape.is_even) return sequences_of_replica(problem, shape);
  return most_of(shape, [&](const Shape::Stage& stage) {
    double fastest = 0, all = 0;
    for (const Shape::Band& band : stage.bands) {
      const double speed = arithmetic_of(*problem.workers[band.worker].card, problem.dtype).products;
      fastest = std::max(fastest, speed);
      all += speed * band.replicas;
    }
    return static_cast<int>(std::ceil(static_cast<double>(problem.sequences) * fastest / all - 1e-6));
  });
}

bool cuts_every_stage(int shard_group, const Shape& shape) {
  return std::ranges::all_of(shape.stages, [&](const Shape::Stage& stage) {
    const auto ranks = static_cast<int>(stage.workers.size());
    return shard_group >= ranks || (ranks % shard_group == 0 && shard_group % stage.tensor == 0);
  });
}

// All, and then a node's ranks and a site's, which keep the sharding off the slower links.
std::vector<int> shard_groups(const Shape& shape) {
  std::set<int> groups = {0};
  const int ranks = most_of(shape, [](const auto& stage) { return static_cast<int>(stage.workers.size()); });
  const int tensor = most_of(shape, [](const auto& stage) { return stage.tensor; });
  for (const Shape::Stage& stage : shape.stages) {
    for (const Shape::Band& band : stage.bands) {
      for (const int group :
           {band.crowd.on_node, 8 * band.crowd.on_node, band.crowd.in_site, shape.ranks == 4 ? 2 : 0}) {
        if (group > tensor && group < ranks && cuts_every_stage(group, shape)) groups.insert(group);
      }
    }
  }
  return {groups.begin(), groups.end()};
}

std::vector<Offloading> offloadings_of(const Problem& problem) {
  using enum Offloading;
  if (problem.must_offload) return {optimizer, state, all};
  return problem.may_offload ? std::vector{none, optimizer, state, all} : std::vector{none};
}

// Each of `all`, with each of the values in its place.
template <typename T>
void vary(std::vector<Settings>& all, T Settings::*member, const auto& values_for) {
  std::vector<Settings> varied;
  for (Settings settings : all) {
    for (const auto& value : values_for(settings)) {
      settings.*member = static_cast<T>(value);
      varied.push_back(settings);
    }
  }
  all = std::move(varied);
}

std::vector<Order> orders_for(const Settings& settings, const Problem& problem, const Shape& shape,
                              bool glances) {
  const Given& given = problem.given;
  if (given.order) return {*given.order};
  if (given.wave > 1) return {Order::layer_major};
  if (given.virtual_stages > 1) return {Order::interleaved, Order::layer_major};
  std::vector<Order> orders;
  if (settings.zero < 2 || !glances) orders.push_back(Order::one_f_one_b);
  if (settings.zero >= 2 || settings.offloads()) orders.push_back(Order::layer_major);
  if (shape.stages.size() == 1 || (glances && settings.zero >= 2)) return orders;
  if (settings.recompute == Recompute::none) orders.push_back(Order::zero_bubble);
  if (!glances) orders.push_back(Order::interleaved);
  return orders;
}

void add_with_other_settings(std::vector<Candidate>& found, const Candidate& candidate,
                             const Problem& problem, const Shape& shape) {
  const Settings& own = candidate.settings;
  const auto add = [&](auto member, auto value) {
    Settings settings = own;
    settings.*member = value;
    if (settings.order != own.order) {
      settings.virtual_stages =
          problem.given.virtual_stages.value_or(settings.order == Order::interleaved ? 2 : 0);
      if (settings.order == Order::layer_major)
        settings.wave =
            problem.given.wave.value_or(divide_up(sequences_of_fastest(problem, shape), own.micro_batch));
    }
    if (settings == own) return;
    found.push_back({candidate.shape, settings, candidate.stages});
    found.push_back({candidate.shape, settings});
  };
  for (int zero = 0; zero <= 3; ++zero) add(&Settings::zero, zero);
  for (const int group : shard_groups(shape)) add(&Settings::shard_group, group);
  for (const int degree : expert_degrees(problem, shape)) add(&Settings::expert, degree);
  add(&Settings::sequence, !own.sequence);
  for (const Offloading offloading : offloadings_of(problem)) add(&Settings::offloading, offloading);
  for (const Order order : {Order::one_f_one_b, Order::interleaved, Order::zero_bubble, Order::layer_major})
    add(&Settings::order, order);
  for (const Recompute recompute : {Recompute::none, Recompute::selective, Recompute::full})
    add(&Settings::recompute, recompute);
  const auto around = [&](auto member, int64_t most) {
    const auto value = own.*member;
    for (const auto other : {value / 2, value - 1, value + 1, value * 2}) {
      if (other >= 1 && other <= most) add(member, other);
    }
  };
  around(&Settings::micro_batch, std::min(problem.most_micro_batch, problem.sequences));
  around(&Settings::virtual_stages, problem.layers + 2);
  around(&Settings::wave, divide_up(problem.sequences, own.micro_batch));
}

void add_with_moved_block(std::vector<Candidate>& found, const Candidate& candidate) {
  const size_t stages = candidate.stages.size();
  for (size_t from = 0; from < stages; ++from) {
    for (size_t to = 0; to < stages; ++to) {
      if (from == to || (stages > kMostStagesToPair && from + 1 != to && to + 1 != from)) continue;
      Candidate& moved = found.emplace_back(candidate);
      --moved.stages[from].layers;
      ++moved.stages[to].layers;
    }
  }
}

// Doubling all first makes the step finer.
void add_with_other_share(std::vector<Candidate>& found, const Candidate& candidate,
                          std::vector<int64_t> Candidate::Stage::*member, int64_t most) {
  for (size_t stage = 0; stage < candidate.stages.size(); ++stage) {
    const size_t bands = (candidate.stages[stage].*member).size();
    for (size_t band = 0; bands > 1 && band < bands; ++band) {
      for (const auto& [scale, step] : {std::pair(1, 1), {1, -1}, {2, 1}, {2, -1}}) {
        Candidate changed = candidate;
        std::vector<int64_t>& shares = changed.stages[stage].*member;
        for (int64_t& share : shares) share *= scale;
        shares[band] += step;
        if (shares[band] >= 0 && std::ranges::max(shares) > 0 && std::ranges::max(shares) <= most)
          found.push_back(std::move(changed));
      }
    }
  }
}

void to_lowest_terms(std::vector<int64_t>& shares) {
  int64_t divisor = 0;
  for (const int64_t share : shares) divisor = std::gcd(divisor, share);
  for (int64_t& share : shares) share /= std::max<int64_t>(divisor, 1);
}

// As divide_experts asks.
bool can_divide_experts(const Candidate& candidate, const Given& given, const Shape& shape) {
  const Settings& settings = candidate.settings;
  for (const Shape::Stage& stage : shape.stages) {
    const int sharers = settings.zero == 0 || settings.shard_group == 0
                            ? stage.replicas()
                            : std::clamp(settings.shard_group / stage.tensor, 1, stage.replicas());
    if (sharers % settings.expert != 0 && settings.expert % sharers != 0) return false;
  }
  // The job's own keys get the engine's answer.
  if (given.expert && !given.stages.empty()) return true;
  return std::ranges::all_of(candidate.stages, [&](const Candidate::Stage& stage) {
    const auto [least, most] = std::ranges::minmax(stage.batch_shares);
    return least == most || (least > 0 && has_one_expert_group(settings, shape));
  });
}

}  // namespace

std::vector<int> expert_degrees(const Problem& problem, const Shape& shape) {
  if (problem.given.expert) return {*problem.given.expert};
  int replicas = 0;
  for (const Shape::Stage& stage : shape.stages) replicas = std::gcd(replicas, stage.replicas());
  // With more, some rank would have no expert.
  const int most = problem.fewest_experts / most_of(shape, [](const auto& stage) { return stage.tensor; });
  std::vector<int> degrees = {1};
  for (int degree = 2; degree <= std::min(replicas, most); ++degree) {
    if (replicas % degree == 0) degrees.push_back(degree);
  }
  return degrees;
}

bool has_one_expert_group(const Settings& settings, const Shape& shape) {
  return shape.stages.size() == 1 && settings.expert == shape.stages.front().replicas();
}

Choice choice_of(const Candidate& candidate, const Shape& shape, const Given& given) {
  Choice choice = {given.stages, candidate.settings};
  choice.stages.resize(shape.stages.size());
  for (size_t number = 0; number < shape.stages.size(); ++number) {
    const Shape::Stage& arranged = shape.stages[number];
    const Candidate::Stage& chosen = candidate.stages[number];
    Choice::Stage& stage = choice.stages[number];
    stage.layers = chosen.layers;
    stage.spared = chosen.spared;
    if (!given.stages.empty()) continue;
    stage.workers = arranged.workers;
    stage.tensor = arranged.tensor;
    for (size_t band = 0; band < arranged.bands.size(); ++band) {
      const int replicas = arranged.bands[band].replicas;
      stage.batch_shares.insert(stage.batch_shares.end(), replicas, chosen.batch_shares[band]);
      stage.state_shares.insert(stage.state_shares.end(), size_t{1} * replicas * stage.tensor,
                                chosen.state_shares[band]);
    }
  }
  return choice;
}

std::vector<Settings> list_settings(const Problem& problem, const Shape& shape, int expert, Breadth breadth) {
  const Given& given = problem.given;
  const bool glances = breadth == Breadth::glance;
  const int64_t sequences = sequences_of_replica(problem, shape);
  const bool has_replicas = most_of(shape, [](const auto& stage) { return stage.replicas(); }) > 1;

  std::vector<Settings> all = {{.expert = expert, .sequence = given.sequence.value_or(true)}};
  vary(all, &Settings::offloading, [&](const Settings& /*settings*/) {
    return glances ? std::vector{offloadings_of(problem).back()} : offloadings_of(problem);
  });
  vary(all, &Settings::micro_batch, [&](const Settings& /*settings*/) {
    std::vector<int64_t> sizes = even_parts(sequences, problem.most_micro_batch);
    if (glances && sizes.size() > 2) sizes = {sizes[sizes.size() / 2 - 1], sizes.back()};
    return given_or(given.micro_batch, sizes);
  });
  vary(all, &Settings::zero, [&](const Settings& /*settings*/) {
    if (!has_replicas && given.shard_group <= 1) return given_or(given.zero, {0});
    return given_or(given.zero, glances                 ? std::vector{1, 3}
                                : given.shard_group > 1 ? std::vector{1, 2, 3}
                                                        : std::vector{0, 1, 2, 3});
  });
  const std::vector<int> groups = glances ? std::vector{0} : shard_groups(shape);
  vary(all, &Settings::shard_group, [&](const Settings& settings) {
    return given_or(given.shard_group, settings.zero > 0 ? groups : std::vector{0});
  });
  vary(all, &Settings::recompute, [&](const Settings& /*settings*/) {
    using enum Recompute;
    return given_or(given.recompute, glances ? std::vector{none, full} : std::vector{none, selective, full});
  });
  vary(all, &Settings::order,
       [&](const Settings& settings) { return orders_for(settings, problem, shape, glances); });
  // With one segment, interleaved order is 1F1B with more micro-batches in flight, which can hide slow hops.
  vary(all, &Settings::virtual_stages, [&](const Settings& settings) {
    return given_or(given.virtual_stages,
                    settings.order == Order::interleaved ? std::vector{1, 2, 4} : std::vector{0});
  });
  vary(all, &Settings::wave, [&](const Settings& settings) {
    const int64_t longest = settings.order == Order::layer_major
                                ? divide_up(sequences_of_fastest(problem, shape), settings.micro_batch)
                                : 1;
    std::vector<int64_t> waves = even_parts(longest, longest);
    if (glances && waves.size() > 2) waves = {waves.front(), waves[waves.size() / 2]};
    return given.wave ? std::vector<int64_t>{*given.wave} : waves;
  });
  return all;
}

std::vector<Candidate> neighbours_of(const Candidate& candidate, const Problem& problem, const Shape& shape) {
  std::vector<Candidate> found = {{candidate.shape, candidate.settings}};
  add_with_other_settings(found, candidate, problem, shape);
  const std::vector<Choice::Stage>& listed = problem.given.stages;
  if (shape.is_even) return found;
  if (listed.empty() || listed.front().layers < 0) add_with_moved_block(found, candidate);
  if (!listed.empty()) return found;
  add_with_other_share(found, candidate, &Candidate::Stage::batch_shares, problem.sequences);
  if (candidate.settings.zero > 0 && candidate.settings.shard_group == 0)
    add_with_other_share(found, candidate, &Candidate::Stage::state_shares, kMostStateShare);
  return found;
}

bool normalize(Candidate& candidate, const Problem& problem, const Shape& shape) {
  const Given& given = problem.given;
  Settings& settings = candidate.settings;
  const auto count = static_cast<int>(candidate.stages.size());
  int most_segments = INT32_MAX;
  for (int number = 0; number < count; ++number) {
    Candidate::Stage& stage = candidate.stages[number];
    if (stage.layers < 0) return false;
    most_segments =
        std::min(most_segments, stage.layers + (number == 0 ? 1 : 0) + (number == count - 1 ? 1 : 0));
    if (given.stages.empty() && (settings.zero == 0 || settings.shard_group > 0))
      std::ranges::fill(stage.state_shares, 1);
    to_lowest_terms(stage.batch_shares);
    to_lowest_terms(stage.state_shares);
  }

  if (count == 1 && settings.order == Order::layer_major && settings.wave == 1 && !given.order &&
      given.virtual_stages <= 1)
    settings.order = Order::one_f_one_b;  // which is the same
  const bool has_segments = settings.order == Order::interleaved || settings.order == Order::layer_major;
  if (!has_segments) settings.virtual_stages = 1;
  // One stage gains nothing from longer segments, which only hold more.
  if (settings.order == Order::layer_major && count == 1 && !given.virtual_stages)
    settings.virtual_stages = 0;
  if (settings.virtual_stages == 0) settings.virtual_stages = most_segments;
  if (settings.order != Order::layer_major) settings.wave = 1;
  // Only waves that divide a tied matrix's period give the bits of 1F1B order.
  const int period = problem.tie_period(settings.micro_batch);
  if (count == 1 && settings.zero < 2 && !given.wave && problem.whole_cost().tied_group >= 0 &&
      divide_up(sequences_of_replica(problem, shape), settings.micro_batch) > period)
    settings.wave = static_cast<int>(std::bit_floor<unsigned>(std::min(settings.wave, period)));
  if (settings.zero == 0 && !given.shard_group) settings.shard_group = 0;
  if (!given.sequence && most_of(shape, [](const auto& stage) { return stage.tensor; }) == 1)
    settings.sequence = true;

  if (settings.expert > 1 && !can_divide_experts(candidate, given, shape)) return false;

  // Where the job leaves it open, nothing is asked for that has nothing to work on.
  const bool has_replicas = most_of(shape, [](const auto& stage) { return stage.replicas(); }) > 1;
  if (!given.zero && given.shard_group <= 1 && settings.zero > 0 && !has_replicas) return false;
  const bool is_pipelined = settings.order == Order::zero_bubble || settings.order == Order::interleaved;
  if (!given.order && is_pipelined && count == 1) return false;
  return settings.virtual_stages >= 1 && settings.virtual_stages <= most_segments && given.allows(settings);
}

}  // namespace strata::planner
