#include "planner/search/search.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <queue>
#include <set>

#include "core/error.h"
#include "core/parallel_for.h"
#include "planner/describe_choice.h"  // DEBUG
#include "planner/search/balance.h"
#include "planner/search/rotations.h"

namespace strata::planner {
namespace {

constexpr size_t kPlans = 5, kNearMisses = 3;
constexpr int kMostChecked = 4;
constexpr size_t kBatch = 4;  // simulations at a time, whatever the threads
constexpr size_t kMostWaiting = 64;

// A search may simulate so many actions, and more for each card. A simulation also costs some by itself, and
// an offloading plan's actions count more, since its tiers must be filled.
constexpr double kLeastActions = 1e6, kActionsPerCard = 2e3, kMostActions = 4e6;
constexpr double kActionsOfSimulation = 300, kActionsOfRank = 2, kWeightOfOffloading = 1.5;

// A plan may be so much slower than the fastest, if it spares the SSD or has memory to spare.
constexpr double kNearlyAsFast = 1.021, kComfortableFullness = 0.97;

// A plan that seems slower than the best is of interest only for comparison, and may take only so many
// actions. One card would take minutes to simulate on a job that is meant for hundreds.
constexpr double kMostActionsToCompare = 240e3;

// How many shapes get all their settings estimated, and of how many families each offers its best.
constexpr size_t kPromisingShapes = 120, kFamiliesOfShape = 8;

// The neighbours of a result this close to the best are tried, and nothing that seems further off than the
// second. The formulas may be too gloomy, so until a family is simulated its leads are taken to need only the
// third of their time.
struct Margins {
  double explored, simulated, hoped;
};
constexpr Margins kUsual = {1.03, 1.10, 0.9}, kAmongFewCards = {1.15, 1.5, 0.75};

constexpr double kPolished = 1.08;
// A result that betters its shape and order by less has no neighbours worth trying, as many plans are nearly
// equal.
constexpr double kLeastGain = 1.0002;

struct Lead {
  Candidate candidate;
  Estimate estimate;
  double expected_seconds = 0;
  std::vector<double> memory_ratios;  // as in Sketch

  bool operator<(const Lead& other) const {
    return std::tie(other.expected_seconds, other.candidate) < std::tie(expected_seconds, candidate);
  }
};

bool is_any(const Shape& /*shape*/) {
  return true;
}

bool is_plain(const Shape& shape) {
  return shape.stages.size() == 1 && shape.stages.front().bands.size() == 1;
}

bool seems_too_large(const Lead& lead) {
  return lead.estimate.fullness > 1 && !lead.candidate.settings.offloads();
}

// How far the formulas were from each stage's fullest card.
std::vector<double> ratios_shown_by(const Outcome& outcome, const Lead& lead) {
  std::vector<double> ratios = lead.memory_ratios;
  ratios.resize(outcome.choice.stages.size(), 1);
  const std::vector<int> workers = outcome.choice.workers_by_rank();
  for (size_t number = 0; number < ratios.size(); ++number) {
    const auto rank =
        std::ranges::lower_bound(workers, lead.estimate.fullest_workers[number]) - workers.begin();
    const int64_t most = outcome.prediction.memory[rank].front();
    ratios[number] *= static_cast<double>(most) / lead.estimate.stage_bytes[number];
  }
  return ratios;
}

// Of plans that are nearly as fast as the first, which is the fastest, the one that is easiest on the machine
// comes first.
void prefer_gentle(std::vector<const Outcome*>& outcomes) {
  const auto strain_of = [](const Outcome* outcome) {
    return std::pair(outcome->prediction.written_bytes > 0, outcome->fullness() > kComfortableFullness);
  };
  const auto end = std::ranges::find_if(outcomes, [&](const Outcome* outcome) {
    return outcome->prediction.step_seconds > kNearlyAsFast * outcomes.front()->prediction.step_seconds;
  });
  std::ranges::stable_sort(outcomes.begin(), end, {}, strain_of);
}

// Of plans that are as fast, the plainest is better.
bool is_better(const Outcome& a, const Outcome& b) {
  const auto rank_of = [](const Outcome& outcome) {
    return std::tuple(std::llround(std::log(outcome.prediction.step_seconds) * 1e5),
                      outcome.prediction.memory.size(), outcome.choice.stages.size(), outcome.choice.settings,
                      outcome.fullness());
  };
  return rank_of(a) < rank_of(b);
}

// Plans of one kind differ only in details.
std::vector<int> kind_of(const Outcome& outcome) {
  const Settings& settings = outcome.choice.settings;
  std::vector<int> kind = {settings.order == Order::round_robin ? -1 : settings.zero};
  for (const Choice::Stage& stage : outcome.choice.stages)
    kind.insert(kind.end(), {static_cast<int>(stage.workers.size()), stage.tensor});
  return kind;
}

std::vector<Outcome> first_of_each_kind(const std::vector<const Outcome*>& outcomes, size_t most) {
  std::vector<Outcome> found;
  std::set<std::vector<int>> kinds;
  for (const Outcome* outcome : outcomes) {
    if (found.size() < most && kinds.insert(kind_of(*outcome)).second) found.push_back(*outcome);
  }
  return found;
}

// Best first: the most promising lead is simulated, and the neighbours of good results become leads.
class Search {
 public:
  Search(const Problem& problem, const SearchOptions& options)
      : problem_(problem),
        options_(options),
        workers_(problem.workers),
        shapes_(list_shapes(problem, workers_)),
        costs_(problem, shapes_),
        has_few_cards_(std::ssize(workers_) <= kFewCards),
        margins_(has_few_cards_ ? kAmongFewCards : kUsual) {}

  Findings run() && {
    const double actions =
        options_.effort *
        std::min(
            kMostActions,
            kLeastActions + (options_.must_fit ? kActionsPerCard * static_cast<double>(workers_.size()) : 0));
    // The formulas are often too hopeful for pipelines and mixed replicas, which would then take all the
    // effort.
    if (problem_.given.has_rivals()) explore(is_plain, actions / 8);
    explore(is_any, actions / 2);
    explore(is_any, actions / 2, /*polishes=*/true);
    if (problem_.given.has_rivals()) {
      findings_.best_even = explore([](const Shape& shape) { return shape.is_even; }, actions / 4);
      findings_.skipped_even = has_skipped_;
      findings_.best_single = explore([](const Shape& shape) { return shape.ranks == 1; }, actions / 16);
      findings_.skipped_single = has_skipped_;
    }
    rotations_ = try_rotations(problem_, least_seconds_,
                               {.threads = options_.threads, .whole_actions = options_.whole_actions()});
    check_best();
    rank();
    return std::move(findings_);
  }

 private:
  using Filter = bool (*)(const Shape&);
  using Family = std::tuple<bool, bool, Order, bool, bool, Offloading>;

  std::optional<Lead> lead_of(Candidate candidate, const std::vector<double>& memory_ratios = {}) {
    ++findings_.estimated;
    const std::optional<Estimate> estimate = balance(candidate, costs_, memory_ratios);
    if (!estimate) return {};
    return Lead{std::move(candidate), *estimate, estimate->seconds, memory_ratios};
  }

  // Best last.
  std::vector<Lead> leads_of(int shape, Breadth breadth) {
    std::vector<Lead> leads;
    for (const Settings& settings : list_settings(problem_, shapes_[shape], breadth)) {
      if (std::optional<Lead> lead = lead_of({shape, settings})) leads.push_back(std::move(*lead));
    }
    std::sort(leads.begin(), leads.end());
    return leads;
  }

  void seed(Filter wanted) {
    std::vector<std::pair<double, int>> promising;
    for (int shape = 0; shape < std::ssize(shapes_); ++shape) {
      if (wanted(shapes_[shape])) promising.emplace_back(0, shape);
    }
    if (promising.size() > kPromisingShapes && !has_few_cards_) {
      for (auto& [seconds, shape] : promising) {
        const std::vector<Lead> leads = leads_of(shape, Breadth::glance);
        seconds = leads.empty() ? HUGE_VAL : leads.back().expected_seconds;
      }
      std::sort(promising.begin(), promising.end());
      promising.resize(kPromisingShapes);
    }
    const bool takes_all = promising.size() == 1 || has_few_cards_;
    for (const auto& [seconds, shape] : promising) {
      std::vector<Lead> leads = leads_of(shape, Breadth::all);
      std::set<Family> families;
      for (auto lead = leads.rbegin(); lead != leads.rend(); ++lead) {
        if (!takes_all && (families.size() == kFamiliesOfShape || !families.insert(family_of(*lead)).second))
          continue;
        if (!seems_too_large(*lead)) lead->expected_seconds *= margins_.hoped;
        leads_.push(std::move(*lead));
      }
    }
  }

  // The formulas are too coarse to tell a plan from its neighbours, and the best may have been found late.
  // Gives that one.
  const Outcome* seed_around_best() {
    std::vector<const Lead*> fitting;
    for (const Lead& lead : simulated_) {
      if (outcomes_.at(lead.candidate).fits()) fitting.push_back(&lead);
    }
    const auto outcome_of = [&](const Lead* lead) -> const Outcome& { return outcomes_.at(lead->candidate); };
    std::ranges::stable_sort(fitting, is_better, outcome_of);
    if (fitting.empty()) return nullptr;
    const Outcome& best = outcome_of(fitting.front());
    margins_.explored = std::max(margins_.explored, kPolished);
    for (const Lead* lead : fitting) learn_from(*lead, outcome_of(lead), best.prediction.step_seconds);
    return &best;
  }

  static double weight_of(const Lead& lead) {
    return lead.candidate.settings.offloads() ? kWeightOfOffloading : 1;
  }

  bool is_too_long(const Lead& lead, double actions_left) const {
    const double actions = lead.estimate.actions * weight_of(lead);
    const bool may_win = least_seconds_ < HUGE_VAL && lead.estimate.seconds < least_seconds_;
    return !may_win && actions > std::max(kMostActionsToCompare, actions_left);
  }

  // The formulas err alike within one.
  Family family_of(const Lead& lead) const {
    const Shape& shape = shapes_[lead.candidate.shape];
    const bool is_ragged = std::ranges::any_of(shape.stages, [&](const Shape::Stage& stage) {
      return stage.replicas() != shape.stages.front().replicas() || stage.bands.size() > 1;
    });
    return {shape.stages.size() > 1,
            is_ragged,
            lead.candidate.settings.order,
            lead.candidate.settings.zero >= 2,
            lead.candidate.settings.shard_group > 1,
            lead.candidate.settings.offloading};
  }

  // The next few that may beat `best`. A lead goes back in line if its family has proved slower than it
  // seemed, and waits for the result if it is the second of a new family.
  std::vector<Lead> next_leads(double best, double actions_left, bool must_answer) {
    std::vector<Lead> batch, waiting;
    std::set<Family> new_families;
    double taken = 0;
    while (!leads_.empty() && batch.size() < kBatch && (batch.empty() || taken < actions_left / 2) &&
           leads_.top().expected_seconds < margins_.simulated * best) {
      Lead lead = leads_.top();
      leads_.pop();
      const bool has_answer = best < HUGE_VAL || (must_answer && least_seconds_ < HUGE_VAL);
      if (lead.estimate.least_seconds > best ||
          (has_answer && lead.estimate.actions * weight_of(lead) > actions_left / 2))
        continue;
      if (!must_answer && is_too_long(lead, actions_left)) {
        has_skipped_ = true;
        continue;
      }
      const auto error = least_errors_.find(family_of(lead));
      if (const double expected = error == least_errors_.end() ? 0 : error->second * lead.estimate.seconds;
          expected > lead.expected_seconds) {
        lead.expected_seconds = expected;
        leads_.push(std::move(lead));
      } else if (new_families.contains(family_of(lead))) {
        waiting.push_back(std::move(lead));
        if (waiting.size() == kMostWaiting) break;
      } else if (tried_.insert(lead.candidate).second) {
        if (error == least_errors_.end()) new_families.insert(family_of(lead));
        taken += lead.estimate.actions * weight_of(lead);
        batch.push_back(std::move(lead));
      }
    }
    for (Lead& lead : waiting) leads_.push(std::move(lead));
    return batch;
  }

  // The formulas count one cohort for each band. But where stages differ in replicas, each of those may be
  // its own.
  int most_cohorts(const Lead& lead, double actions_left) const {
    if (least_seconds_ == HUGE_VAL || has_few_cards_ || shapes_[lead.candidate.shape].is_even)
      return INT32_MAX;
    double bands = 0;
    for (const Shape::Stage& stage : shapes_[lead.candidate.shape].stages)
      bands += static_cast<double>(stage.bands.size());
    return static_cast<int>(
        bands * std::clamp(actions_left / 2 / (lead.estimate.actions * weight_of(lead)), 1.0, 1e3));
  }

  // Gives the actions that it took.
  double simulate_all(const std::vector<Lead>& batch, double actions_left) {
    std::vector<std::optional<Outcome>> found(batch.size());
    std::vector<std::string> refusals(batch.size());
    std::vector<int64_t> wasted(batch.size());
    std::mutex large_turn;
    parallel_for(std::ssize(batch), options_.threads, [&](int64_t index) {
      const Candidate& candidate = batch[index].candidate;
      if (outcomes_.contains(candidate)) return;
      try {
        found[index] = try_choice(choice_of(candidate, shapes_[candidate.shape], problem_.given), problem_,
                                  {.threads = batch.size() == 1 ? options_.threads : 1,
                                   .is_memory_rough = true,
                                   .most_cohorts = most_cohorts(batch[index], actions_left),
                                   .whole_actions = options_.whole_actions(),
                                   .large_turn = &large_turn});
      } catch (const TooLarge& error) {
        wasted[index] = error.actions;
        refusals[index] = error.what();
      } catch (const InputError& error) {
        refusals[index] = error.what();
      }
    });
    double actions = 0;
    for (size_t index = 0; index < batch.size(); ++index) {
      if (first_refusal_.empty()) first_refusal_ = refusals[index];
      actions += kActionsOfSimulation + kActionsOfRank * shapes_[batch[index].candidate.shape].ranks;
      actions += static_cast<double>(wasted[index]);
      if (std::getenv("DBG")) {
        const auto& L = batch[index];
        const Choice c = choice_of(L.candidate, shapes_[L.candidate.shape], problem_.given);
        std::string st;
        for (auto& s : c.stages)
          st += fmt::format(" {}x{}:{}", s.workers.size() / s.tensor, s.tensor, s.layers);
        fmt::print(
            stderr, "est {:.4g} exp {:.4g} got {:.4g} full {:.2f}/{:.2f} act {:.0f}/{} coh {} | {} |{} {}\n",
            L.estimate.seconds, L.expected_seconds, found[index] ? found[index]->prediction.step_seconds : 0,
            L.estimate.fullness, found[index] ? found[index]->fullness() : 0, L.estimate.actions,
            found[index] ? found[index]->prediction.actions : 0,
            found[index] ? found[index]->prediction.cohorts : 0,
            describe(c, problem_).substr(describe_cards(c.workers_by_rank(), workers_).size()), st,
            refusals[index].substr(0, 40));
      }  // DEBUG
      if (!found[index]) continue;
      actions += static_cast<double>(found[index]->prediction.actions) * weight_of(batch[index]);
      simulated_.push_back(batch[index]);
      outcomes_.emplace(batch[index].candidate, std::move(*found[index]));
    }
    return actions;
  }

  void learn_from(const Lead& lead, const Outcome& outcome, double best) {
    const double seconds = outcome.prediction.step_seconds;
    const bool may_offload = lead.candidate.settings.offloads();
    const bool was_penalized = seems_too_large(lead);
    const double error = was_penalized ? 1 : seconds / lead.estimate.seconds;
    if (!was_penalized && outcome.fits()) {
      double& least = least_errors_.try_emplace(family_of(lead), error).first->second;
      least = std::min(least, error);
    }
    if (seconds > margins_.explored * best) return;
    double& record =
        records_.try_emplace({lead.candidate.shape, lead.candidate.settings.order}, HUGE_VAL).first->second;
    if (kLeastGain * seconds > record) return;
    if (outcome.fits()) record = seconds;
    const std::vector<double> memory_ratios = may_offload && !outcome.usage.is_short_of(Tier::device)
                                                  ? lead.memory_ratios
                                                  : ratios_shown_by(outcome, lead);
    for (Candidate& candidate : neighbours_of(lead.candidate, problem_, shapes_[lead.candidate.shape])) {
      std::optional<Lead> next = lead_of(std::move(candidate), memory_ratios);
      if (!next || tried_.contains(next->candidate)) continue;
      if (family_of(*next) == family_of(lead)) next->expected_seconds *= error;
      leads_.push(std::move(*next));
    }
  }

  std::optional<Outcome> explore(Filter wanted, double actions, bool polishes = false) {
    leads_ = {};
    if (!polishes) tried_.clear();
    records_.clear();
    has_skipped_ = false;
    const Outcome* best = polishes ? seed_around_best() : nullptr;
    if (best == nullptr) seed(wanted);
    const auto best_seconds = [&] { return best != nullptr ? best->prediction.step_seconds : HUGE_VAL; };
    for (bool is_first = true; actions > 0 || is_first; is_first = false) {
      const std::vector<Lead> batch = next_leads(best_seconds(), actions, wanted == is_any);
      if (batch.empty()) break;
      actions -= simulate_all(batch, actions);
      for (const Lead& lead : batch) {
        const auto found = outcomes_.find(lead.candidate);
        if (found == outcomes_.end()) continue;
        if (found->second.fits() && (best == nullptr || is_better(found->second, *best)))
          best = &found->second;
        least_seconds_ = std::min(least_seconds_, best_seconds());
        learn_from(lead, found->second, best_seconds());
      }
    }
    return best != nullptr ? std::optional(*best) : std::nullopt;
  }

  // The search's figures are rough, and those of the answer must not be. Where a few have proved too hopeful, those that still seem
  // faster are given up.
  void check_best() {
    for (std::set<const Outcome*> checked;;) {
      std::vector<const Outcome*> ranked;
      for (const auto& [candidate, outcome] : outcomes_) {
        if (outcome.fits() || !options_.must_fit) ranked.push_back(&outcome);
      }
      std::ranges::stable_sort(ranked, [](const Outcome* a, const Outcome* b) { return is_better(*a, *b); });
      prefer_gentle(ranked);
      if (ranked.empty() || checked.contains(ranked.front())) return;
      const auto best = std::ranges::find(outcomes_, ranked.front(), [](const auto& entry) { return &entry.second; });
      if (std::ranges::count_if(checked, &Outcome::fits) >= kMostChecked) {
        outcomes_.erase(best);
        continue;
      }
      best->second = try_choice(best->second.choice, problem_, {.threads = options_.threads});
      checked.insert(&best->second);
    }
  }

  void rank() {
    if (outcomes_.empty() && rotations_.empty() && !first_refusal_.empty())
      throw InputError("{}", first_refusal_);
    findings_.simulated = std::ssize(outcomes_) + std::ssize(rotations_);
    std::vector<const Outcome*> fitting, others;
    for (const auto& [candidate, outcome] : outcomes_)
      (outcome.fits() ? fitting : others).push_back(&outcome);
    for (const Outcome& outcome : rotations_) (outcome.fits() ? fitting : others).push_back(&outcome);
    std::ranges::stable_sort(fitting, [](const Outcome* a, const Outcome* b) { return is_better(*a, *b); });
    if (!options_.must_fit) {
      std::ranges::stable_sort(others, [](const Outcome* a, const Outcome* b) { return is_better(*a, *b); });
      findings_.plans = first_of_each_kind(fitting.empty() ? others : fitting, 1);
      return;
    }
    prefer_gentle(fitting);
    findings_.plans = first_of_each_kind(fitting, kPlans);
    std::erase_if(others, [&](const Outcome* other) {
      return !fitting.empty() && !is_better(*other, *fitting.front());
    });
    std::ranges::stable_sort(others, {}, &Outcome::fullness);
    findings_.near_misses = first_of_each_kind(others, kNearMisses);
  }

  const Problem& problem_;
  SearchOptions options_;
  const std::vector<Worker>& workers_;
  std::vector<Shape> shapes_;
  RoughCosts costs_;
  bool has_few_cards_;
  Margins margins_;

  std::priority_queue<Lead> leads_;
  std::set<Candidate> tried_;
  std::map<Candidate, Outcome> outcomes_;
  std::vector<Lead> simulated_;
  std::vector<Outcome> rotations_;
  std::map<Family, double> least_errors_;            // simulated over estimated seconds
  std::map<std::pair<int, Order>, double> records_;  // the least seconds of each shape and order
  double least_seconds_ = HUGE_VAL;                  // of a plan that fits
  bool has_skipped_ = false;                         // a lead, as too long to simulate
  std::string first_refusal_;
  Findings findings_;
};

}  // namespace

Findings search(const Problem& problem, const SearchOptions& options) {
  Findings findings = Search(problem, options).run();
  if (!findings.plans.empty() || findings.near_misses.empty()) return findings;

  // Fast plans come first, so the effort may have run out before the leanest.
  if (problem.given.micro_batch && problem.given.recompute) return findings;
  Job lean = problem.job;
  lean.train.micro_batch = problem.given.micro_batch.value_or(1);
  lean.offload.recompute = problem.given.recompute.value_or(Recompute::full);
  try {
    Findings second =
        Search(problem.with(lean), {.threads = options.threads, .effort = options.effort / 2}).run();
    second.estimated = findings.estimated += second.estimated;
    second.simulated = findings.simulated += second.simulated;
    const bool is_nearer = !second.near_misses.empty() &&
                           second.near_misses.front().fullness() < findings.near_misses.front().fullness();
    return !second.plans.empty() || is_nearer ? second : findings;
  } catch (const InputError&) {
    return findings;  // the engine takes no step of so many micro-batches
  }
}

}  // namespace strata::planner
