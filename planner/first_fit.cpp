#include "planner/first_fit.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "planner/keys/batch_sizes.h"
#include "planner/keys/make_layout.h"

namespace strata::planner {
namespace {

// `keys` are the job's, or those of a choice that takes these workers.
Choice choice_of(const Job& keys, const Problem& problem, const std::vector<int>& workers) {
  const Layout layout = make_layout(keys, problem.model, static_cast<int>(workers.size()));
  Choice choice = {
      .settings = {.zero = static_cast<int>(keys.parallel.zero.value_or(layout.shards_weights ? 3 : 0)),
                   .shard_group = static_cast<int>(keys.parallel.shard_group.value_or(0)),
                   .expert = layout.stages.front().expert,
                   .sequence = keys.parallel.sequence.value_or(true),
                   .order = layout.order,
                   .virtual_stages = std::max(1, layout.segment_count() / layout.stage_count())}};
  const std::vector<int> blocks = blocks_of_stages(layout);
  for (const Stage& stage : layout.stages) {
    Choice::Stage& own = choice.stages.emplace_back(Choice::Stage{
        blocks[choice.stages.size()], {}, stage.tensor, stage.shares_of_batch(), stage.state_shares});
    for (const int rank : stage.ranks) own.workers.push_back(workers[rank]);
  }
  return choice;
}

Choice without_sparing(Choice choice) {
  for (Choice::Stage& stage : choice.stages) stage.spared = {};
  return choice;
}

Choice plain_of(const Choice& start, const Problem& problem) {
  Choice plain = without_sparing(start);
  Settings& settings = plain.settings;
  const bool needs_no_waves =
      settings.order == Order::layer_major && plain.stages.size() == 1 && settings.zero < 2;
  if (!problem.given.order &&
      (settings.order == Order::zero_bubble || (needs_no_waves && !problem.given.wave))) {
    settings.order = Order::one_f_one_b;
    settings.virtual_stages = settings.wave = 1;
  }
  return plain;
}

// In round-robin order, what is kept must cross to another GPU, which takes longer than computing it again.
std::vector<Recompute> recomputations(const Problem& problem, Order order) {
  if (problem.purpose != Purpose::train) return {Recompute::none};
  if (problem.given.recompute) return {*problem.given.recompute};
  if (order == Order::round_robin && !problem.on_cpus) return {Recompute::full};
  return {Recompute::none, Recompute::selective, Recompute::full};
}

// Settles what can change the order of sums, on one layout and with one reach of offloading.
class Ladder {
 public:
  Ladder(const Problem& problem, Choice start, Offloading offloading)
      : problem_(problem), choice_(std::move(start)) {
    choice_.settings.offloading = offloading;
    const offload::TierWishes tiers = problem.tiers_for(choice_.settings);
    streams_ = tiers.weights != Tier::device || tiers.gradients != Tier::device;
    const std::vector<int> workers = choice_.workers_by_rank();
    Job keys = problem.job_for(choice_);
    keys.parallel.wave = problem.job.parallel.wave;
    if (streams_ && !problem.given.order) {  // layer-major order moves state once for a whole wave
      keys.parallel.schedule = Order::layer_major;
      keys.parallel.virtual_stages = problem.job.parallel.virtual_stages;
      choice_ = choice_of(keys, problem, workers);
      choice_.settings.offloading = offloading;
    }
    const Layout layout = make_layout(keys, problem.model, static_cast<int>(workers.size()));
    micro_batches_ = micro_batch_sizes(problem.job, layout, problem.good_tokens);
    check_micro_batch(problem.job, layout, micro_batches_.front());
    std::erase_if(micro_batches_,
                  [&](int64_t size) { return !within_step_limit(problem.job, layout, size); });
    recomputations_ = recomputations(problem, layout.order);
    // Zero-bubble order keeps activations until the weight gradients, which would undo recomputation.
    may_split_ = !problem.given.order && layout.stage_count() > 1 && layout.order == Order::one_f_one_b &&
                 recomputations_.front() == Recompute::none;
  }

  Choice fastest() && {
    Settings& settings = choice_.settings;
    settings.micro_batch = micro_batches_.front();
    settings.recompute = recomputations_.front();
    settings.wave = problem_.waves(choice_).front();
    if (may_split_) settings.order = Order::zero_bubble;
    return std::move(choice_);
  }

  Choice leanest() && {
    Settings& settings = choice_.settings;
    settings.micro_batch = micro_batches_.back();
    settings.recompute = recomputations_.back();
    settings.wave = problem_.waves(choice_).back();
    return std::move(choice_);
  }

  Choice settle() && {
    streams_ ? settle_for_streaming() : settle_for_resident_weights();
    choice_.settings.recompute = recomputations_.front();
    return std::move(choice_);
  }

 private:
  bool fits() const { return survey_.fits(problem_, choice_); }

  // Takes the first of `values` that fits, or else the last.
  template <typename Value>
  void take_first(Value Settings::*member, const std::vector<Value>& values) {
    for (const Value& value : values) {
      choice_.settings.*member = value;
      if (&value == &values.back() || fits()) return;
    }
  }

  // A smaller micro-batch costs less speed than recomputation does.
  void settle_for_resident_weights() {
    Settings& settings = choice_.settings;
    settings.recompute =
        problem_.tiers_for(settings).activations ? recomputations_.front() : recomputations_.back();
    settings.wave = problem_.given.wave.value_or(1);
    take_first(&Settings::micro_batch, micro_batches_);

    // The wave is the largest that fits with the least recomputation that allows a good one: it fills the
    // pipeline, and its compute is long enough to hide a layer's traffic.
    const std::vector<int> sizes = problem_.waves(choice_);
    const int64_t hiding = problem_.good_tokens / (settings.micro_batch * problem_.sequence_length);
    const int64_t good = std::min<int64_t>(sizes.front(), std::max(std::ssize(choice_.stages), hiding));
    for (const Recompute recompute : recomputations_) {
      settings.recompute = recompute;
      take_first(&Settings::wave, sizes);
      if (sizes.size() == 1 || (settings.wave >= good && fits())) break;
    }
    if (may_split_) take_first(&Settings::order, {Order::zero_bubble, Order::one_f_one_b});
  }

  // Experts that are held come twice in a wave, and those that stream three times for each micro-batch.
  void settle_for_streaming() {
    if (problem_.fewest_experts == 0) {
      settle_for_long_waves();
      return;
    }
    Settings& settings = choice_.settings;
    survey_ = Survey().without_streaming();
    const bool may_hold = settle_for_long_waves();
    const Settings holding = settings;
    const auto moves_less = [&](int64_t size) {
      return !may_hold || 2 * size > 3 * holding.micro_batch * holding.wave;
    };
    survey_ = Survey();
    for (const int64_t size : micro_batches_) {
      settings.micro_batch = size;
      settings.wave = problem_.waves(choice_).back();
      if (moves_less(size) && fits()) return take_first(&Settings::wave, problem_.waves(choice_));
    }
    settings = holding;
  }

  // Traffic grows with the number of waves, so a long wave matters most.
  // Only a much smaller micro-batch is too high a price for it. Says whether any fits.
  bool settle_for_long_waves() {
    Settings& settings = choice_.settings;
    settings.recompute = recomputations_.back();
    settings.micro_batch = micro_batches_.back();
    settings.wave = problem_.waves(choice_).back();
    if (!fits()) return false;

    std::vector<Settings> fitting;
    for (const int64_t size : micro_batches_) {
      settings.micro_batch = size;
      const std::vector<int> sizes = problem_.waves(choice_);
      settings.wave = sizes.back();
      if (!fits()) continue;
      take_first(&Settings::wave, sizes);
      fitting.push_back(settings);
      if (settings.wave == sizes.front() || fitting.size() == 3) break;
    }
    settings =
        std::ranges::max(fitting, {}, [](const Settings& each) { return each.micro_batch * each.wave; });
    return true;
  }

  const Problem& problem_;
  Survey survey_;
  Choice choice_;
  bool streams_ = false;  // state travels for each visit of a unit
  bool may_split_ = false;
  std::vector<int64_t> micro_batches_;  // each list has the fastest first
  std::vector<Recompute> recomputations_;
};

// To stream experts costs more than any recomputation or other offloading.
std::optional<Choice> first_that_fits(const Problem& problem, const std::vector<Choice>& choices,
                                      const Survey& survey) {
  std::vector<Survey> surveys = {survey};
  if (problem.fewest_experts > 0) surveys.insert(surveys.begin(), survey.without_streaming());
  for (const Survey& each : surveys) {
    for (const Choice& choice : choices) {
      if (each.fits(problem, choice)) return choice;
    }
  }
  return {};
}

Choice plain_layout(const Problem& problem) {
  const bool takes_all = problem.uses_all_cards || !problem.given.has_layout();
  std::vector<int> workers(takes_all ? std::ssize(problem.workers) : fewest_ranks(problem.job.parallel));
  std::iota(workers.begin(), workers.end(), 0);
  for (const int rank : workers) {
    const Worker &first = problem.workers.front(), &own = problem.workers[rank];
    if (problem.given.order != Order::round_robin || own.node == first.node) continue;
    throw InputError(
        "{} is round-robin, whose ranks share their host's memory, but the job has rank 0 on {} and rank {} "
        "on {}. Start all ranks on one host, or use parallel.schedule=layer-major.",
        problem.job.locate("parallel.schedule"), first.host_name(), rank, own.host_name());
  }
  return choice_of(problem.job, problem, workers);
}

}  // namespace

Choice usual_choice(const Problem& problem) {
  return Ladder(problem, plain_layout(problem), Offloading::none).fastest();
}

Choice leanest_choice(const Problem& problem, const Choice& start) {
  return Ladder(problem, plain_of(start, problem), Offloading::all).leanest();
}

Choice first_fit(const Problem& problem, const Choice& start) {
  Choice choice;
  for (const Offloading level : {Offloading::none, Offloading::optimizer, Offloading::all}) {
    // An offloading plan takes long to size, and none takes less of the device than this one.
    if (level == Offloading::optimizer) {
      choice = leanest_choice(problem, start);
      if (Survey().lacks_device(problem, choice)) break;
    }
    choice = Ladder(problem, plain_of(start, problem), level).settle();
    choice.settings.offloading = std::min(level, Offloading::state);
    std::vector<Choice> choices = concessions(problem, choice);
    std::erase_if(choices, [&](const Choice& each) { return each.settings.offloading > level; });
    if (std::optional<Choice> found = first_that_fits(problem, choices, Survey())) return *found;
  }
  choice.settings.offloading = Offloading::none;
  return choice;
}

// Activations spill by themselves only with the most recomputation, which keeps least.
std::vector<Choice> concessions(const Problem& problem, const Choice& choice) {
  const std::vector<Recompute> all = recomputations(problem, choice.settings.order);
  std::vector<Choice> found;
  const auto add = [&](Offloading level, Recompute recompute) {
    Choice next = without_sparing(choice);
    next.settings.offloading = level;
    next.settings.recompute = recompute;
    const auto is_same = [&](const Choice& other) {
      return other.settings.recompute == recompute &&
             problem.tiers_for(other.settings) == problem.tiers_for(next.settings);
    };
    if (std::ranges::none_of(found, is_same)) found.push_back(std::move(next));
  };
  const Settings& own = choice.settings;
  constexpr Offloading kLevels[] = {Offloading::none, Offloading::optimizer, Offloading::state,
                                    Offloading::all};
  for (const Offloading level : kLevels) {
    if (level <= own.offloading) add(level, own.recompute);
  }
  for (const Offloading level : kLevels) {
    for (const Recompute recompute : all) {
      const bool moves_more =
          problem.tiers_for({.order = own.order, .offloading = level}) != problem.tiers_for(own);
      const bool gives_way = level >= own.offloading && (moves_more || recompute > own.recompute);
      if (gives_way && (level < Offloading::all || recompute == all.back())) add(level, recompute);
    }
  }
  if (choice.spared_blocks() > 0) found.insert(found.begin(), choice);
  return found;
}

std::optional<Choice> give_way(const Problem& problem, const Choice& choice, const Survey& survey) {
  return first_that_fits(problem, concessions(problem, choice), survey);
}

}  // namespace strata::planner
