#include "planner/search/search.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <map>
#include <queue>
#include <set>

#include "core/error.h"
#include "core/parallel_for.h"
#include "planner/search/balance.h"
#include "planner/search/corrections.h"
#include "planner/search/ranking.h"
#include "planner/search/rotations.h"

namespace strata::planner {
namespace {

constexpr size_t kPlans = 5, kNearMisses = 3;
constexpr int kMostChecked = 4;
constexpr size_t kBatch = 4;  // simulations at a time, whatever the threads
constexpr size_t kMostWaiting = 256;

// A search may simulate so many actions, and more for each card. A simulation also costs some by itself, and
// an offloading plan's actions count more, since its tiers must be filled.
constexpr double kLeastActions = 1e6, kActionsPerCard = 2e3, kMostActions = 4e6;
constexpr double kActionsOfSimulation = 300, kActionsOfRank = 2, kWeightOfOffloading = 1.5;

// A plan that seems slower than the best is of interest only for comparison, and may take only so many
// actions. One card would take minutes to simulate on a job that is meant for hundreds.
constexpr double kMostActionsToCompare = 240e3;

// How many shapes get all their settings estimated, and how many leads each of those offers.
constexpr size_t kPromisingShapes = 80, kLeadsOfShape = 12;
// Likewise, the degrees of expert parallelism of each. The others come as neighbours.
constexpr size_t kPromisingDegrees = 2;

// The neighbours of a result are estimated if it is this close to the best, and a lead is simulated if it may
// come this close. Few cards have few plans, so there the last bounds both.
constexpr double kExplored = 1.15, kSimulated = 1, kTriedOfFewCards = 1.3;
// A result that betters its shape and order by less has no neighbours worth trying.
constexpr double kLeastGain = 1.0002;
// What is like a plan that does not fit seems so much slower.
constexpr double kErrorOfMisfit = 1.05;

struct Lead {
  Candidate candidate;
  Estimate estimate;
  std::vector<double> memory_ratios;  // as in Sketch
  double hoped_seconds = 0;

  // Many settings make no difference, such as a wave that is longer than the step.
  using Identity = std::tuple<int, Order, int, std::vector<Candidate::Stage>, double, double>;
  Identity identity() const {
    return {candidate.shape,  candidate.settings.order, candidate.settings.virtual_stages,
            candidate.stages, estimate.seconds,         estimate.fullness};
  }

  double actions() const { return estimate.actions * weight(); }
  double weight() const { return candidate.settings.offloads() ? kWeightOfOffloading : 1; }
  bool operator<(const Lead& other) const {
    return std::tie(other.hoped_seconds, other.candidate) < std::tie(hoped_seconds, candidate);
  }
};

bool is_any(const Shape& /*shape*/) {
  return true;
}

// How far the formulas were from each stage's fullest card.
std::vector<double> ratios_shown_by(const Outcome& outcome, const Lead& lead) {
  std::vector<double> ratios = lead.memory_ratios;
  if (lead.candidate.settings.offloads() && !outcome.usage.is_short_of(Tier::device)) return ratios;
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

// Best first: the most promising lead is simulated, and the neighbours of good results become leads.
class Search {
 public:
  Search(const Problem& problem, const SearchOptions& options)
      : problem_(problem),
        options_(options),
        shapes_(list_shapes(problem)),
        costs_(problem, shapes_),
        has_few_cards_(std::ssize(problem.workers) <= kFewCards) {}

  Findings run() && {
    const double for_cards =
        options_.must_fit ? kActionsPerCard * static_cast<double>(problem_.workers.size()) : 0;
    const double actions = options_.effort * std::min(kMostActions, kLeastActions + for_cards);
    // The formulas are often too hopeful for pipelines and mixed replicas, which would then take all the
    // effort.
    if (problem_.given.has_rivals())
      explore([](const Shape& shape) { return shape.kind == Shape::Kind::replicas; }, actions / 8);
    explore(is_any, actions / 2);
    check_best();
    explore(is_any, actions / 2);
    const double unused = unused_actions_;
    check_best();
    if (problem_.given.has_rivals()) {
      findings_.best_even = explore([](const Shape& shape) { return shape.is_even; }, actions / 8);
      findings_.skipped_even = has_skipped_;
      findings_.best_single = explore([](const Shape& shape) { return shape.ranks == 1; }, actions / 16);
      findings_.skipped_single = has_skipped_;
    }
    rotations_ = try_rotations(problem_, least_seconds_, actions / 6 + unused,
                               {.threads = options_.threads, .whole_actions = options_.whole_actions()});
    check_best();
    rank();
    return std::move(findings_);
  }

 private:
  using Filter = bool (*)(const Shape&);
  struct Result {
    Lead lead;
    Outcome outcome;
    bool is_rough = true;
  };

  Corrections::Classes classes_of(const Lead& lead) const {
    return Corrections::classes_of(lead.candidate, shapes_[lead.candidate.shape]);
  }

  double hoped_seconds(const Lead& lead) const {
    return lead.estimate.penalized_seconds() * corrections_.hoped_error(classes_of(lead));
  }

  std::optional<Lead> lead_of(Candidate candidate, const std::vector<double>& memory_ratios = {}) {
    ++findings_.estimated;
    const std::optional<Estimate> estimate = balance(candidate, costs_, memory_ratios);
    if (!estimate) return {};
    return Lead{std::move(candidate), *estimate, memory_ratios, estimate->penalized_seconds()};
  }

  std::vector<Lead> estimate_all(int shape, int expert, Breadth breadth) {
    std::vector<Lead> all;
    for (const Settings& settings : list_settings(problem_, shapes_[shape], expert, breadth)) {
      if (std::optional<Lead> lead = lead_of({shape, settings})) all.push_back(std::move(*lead));
    }
    return all;
  }

  std::vector<int> promising_degrees(int shape, Breadth breadth) {
    std::vector<int> degrees = expert_degrees(problem_, shapes_[shape]);
    if (breadth == Breadth::glance || has_few_cards_ || degrees.size() <= kPromisingDegrees) return degrees;
    std::map<int, double> seconds;
    for (const int degree : degrees) {
      double& least = seconds[degree] = HUGE_VAL;
      for (const Lead& lead : estimate_all(shape, degree, Breadth::glance))
        least = std::min(least, lead.hoped_seconds);
    }
    std::ranges::stable_sort(degrees, {}, [&](int degree) { return seconds[degree]; });
    degrees.resize(kPromisingDegrees);
    return degrees;
  }

  // The best of each class of the shape, best first.
  const std::vector<Lead>& leads_of(int shape, Breadth breadth) {
    const auto [entry, is_new] = first_leads_.try_emplace({shape, breadth});
    if (!is_new) return entry->second;
    std::vector<Lead> all;
    for (const int degree : promising_degrees(shape, breadth))
      std::ranges::move(estimate_all(shape, degree, breadth), std::back_inserter(all));
    std::sort(all.rbegin(), all.rend());
    const bool takes_all = shapes_.size() == 1 || has_few_cards_;
    const size_t most = breadth == Breadth::glance ? 1 : kLeadsOfShape;
    std::set<Corrections::Class> classes;
    for (Lead& lead : all) {
      if (takes_all || (classes.size() < most && classes.insert(classes_of(lead).back()).second))
        entry->second.push_back(std::move(lead));
    }
    return entry->second;
  }

  bool is_tried(const Lead& lead) const {
    return results_.contains(lead.candidate) || tried_.contains(lead.identity());
  }

  void offer(Lead lead) {
    lead.hoped_seconds = hoped_seconds(lead);
    if (!is_tried(lead)) leads_.push(std::move(lead));
  }

  // The best that fits among these shapes.
  std::optional<Outcome> explore(Filter wanted, double actions) {
    std::vector<std::pair<double, int>> promising;
    for (int shape = 0; shape < std::ssize(shapes_); ++shape) {
      if (wanted(shapes_[shape])) promising.emplace_back(0, shape);
    }
    if (promising.size() > kPromisingShapes && !has_few_cards_) {
      for (auto& [seconds, shape] : promising) {
        const std::vector<Lead>& leads = leads_of(shape, Breadth::glance);
        seconds = leads.empty() ? HUGE_VAL : leads.front().hoped_seconds;
      }
      std::sort(promising.begin(), promising.end());
      promising.resize(kPromisingShapes);
    }
    for (const auto& [seconds, shape] : promising) {
      for (const Lead& lead : leads_of(shape, Breadth::all)) offer(lead);
    }
    return follow_leads(wanted, actions);
  }

  // Starts from the leads in line and the neighbours of earlier results, and leaves none in line.
  std::optional<Outcome> follow_leads(Filter wanted, double actions) {
    records_.clear();
    has_skipped_ = false;
    const double explored = has_few_cards_ ? kTriedOfFewCards : kExplored;
    const Outcome* best = nullptr;
    const auto best_seconds = [&] { return best != nullptr ? best->prediction.step_seconds : HUGE_VAL; };
    std::vector<const Result*> fresh;
    for (const auto& [candidate, result] : results_) {
      if (wanted(shapes_[candidate.shape])) fresh.push_back(&result);
    }
    for (bool is_first = true;; is_first = false) {
      std::ranges::stable_sort(fresh, is_better, &Result::outcome);
      for (const Result* result : fresh) {
        if (result->outcome.fits() && (best == nullptr || is_better(result->outcome, *best)))
          best = &result->outcome;
        if (result->outcome.prediction.step_seconds < explored * best_seconds()) offer_neighbours(*result);
      }
      if (actions <= 0 && !is_first) break;
      const std::vector<Lead> batch = next_leads(best_seconds(), actions, wanted == is_any);
      if (batch.empty()) break;
      fresh = simulate_all(batch, actions);
    }
    leads_ = {};
    unused_actions_ = std::max(actions, 0.0);
    return best != nullptr ? std::optional(*best) : std::nullopt;
  }

  void offer_neighbours(const Result& result) {
    const auto& [lead, outcome, is_rough] = result;
    double& record = records_.try_emplace(classes_of(lead)[1], HUGE_VAL).first->second;
    if (kLeastGain * outcome.prediction.step_seconds > record) return;
    if (outcome.fits()) record = outcome.prediction.step_seconds;
    const std::vector<double> memory_ratios = ratios_shown_by(outcome, lead);
    for (Candidate& candidate : neighbours_of(lead.candidate, problem_, shapes_[lead.candidate.shape])) {
      if (std::optional<Lead> next = lead_of(std::move(candidate), memory_ratios)) offer(std::move(*next));
    }
  }

  bool is_too_long(const Lead& lead, double actions_left) const {
    const bool may_win = least_seconds_ < HUGE_VAL && lead.estimate.penalized_seconds() < least_seconds_;
    return !may_win && lead.actions() > std::max(kMostActionsToCompare, actions_left);
  }

  // The next few that may beat `best`. A lead goes back in line if its like have proved slower than they
  // seemed, and waits if one of the batch will show that.
  std::vector<Lead> next_leads(double best, double actions_left, bool must_answer) {
    const double most_seconds = best * (has_few_cards_ ? kTriedOfFewCards : kSimulated);
    const bool has_answer = best < HUGE_VAL || (must_answer && least_seconds_ < HUGE_VAL);
    std::vector<Lead> batch, waiting;
    std::set<Corrections::Class> learning;
    double taken = 0;
    while (!leads_.empty() && leads_.top().hoped_seconds < most_seconds && batch.size() < kBatch &&
           waiting.size() < kMostWaiting && (batch.empty() || taken < actions_left / 2)) {
      Lead lead = leads_.top();
      leads_.pop();
      if (is_tried(lead) || lead.estimate.least_seconds > best ||
          (has_answer && lead.actions() > actions_left / 2))
        continue;
      if (!must_answer && is_too_long(lead, actions_left)) {
        has_skipped_ = true;
      } else if (hoped_seconds(lead) > lead.hoped_seconds) {
        offer(std::move(lead));
      } else if (!learning.insert(corrections_.next_to_learn(classes_of(lead))).second) {
        waiting.push_back(std::move(lead));
      } else {
        tried_.insert(lead.identity());
        taken += lead.actions();
        batch.push_back(std::move(lead));
      }
    }
    for (Lead& lead : waiting) leads_.push(std::move(lead));
    return batch;
  }

  // The formulas count one cohort for each band. But where stages differ in replicas, each of those may be
  // its own.
  int most_cohorts(const Lead& lead, double actions_left) const {
    const Shape& shape = shapes_[lead.candidate.shape];
    if (least_seconds_ == HUGE_VAL || has_few_cards_ || shape.is_even) return INT32_MAX;
    double bands = 0;
    for (const Shape::Stage& stage : shape.stages) bands += static_cast<double>(stage.bands.size());
    const double filling = lead.candidate.settings.offloads() ? kActionsOfFilling * bands : 0;
    return static_cast<int>(bands * std::clamp(actions_left / 4 / (2 * lead.actions() + filling), 1.0, 1e3));
  }

  std::vector<const Result*> simulate_all(const std::vector<Lead>& batch, double& actions_left) {
    std::vector<std::optional<Outcome>> found(batch.size());
    std::vector<std::string> refusals(batch.size());
    std::vector<int64_t> wasted(batch.size());
    std::mutex large_turn;
    // One simulation often outlasts the rest of its batch. More than two threads each would cost memory.
    const int threads = batch.size() == 1 ? options_.threads : std::min(options_.threads, 2);
    parallel_for(std::ssize(batch), options_.threads, [&](int64_t index) {
      const Candidate& candidate = batch[index].candidate;
      try {
        found[index] = try_choice(choice_of(candidate, shapes_[candidate.shape], problem_.given), problem_,
                                  {.threads = threads,
                                   .is_memory_rough = true,
                                   .most_cohorts = most_cohorts(batch[index], actions_left),
                                   .whole_actions = options_.whole_actions(),
                                   .large_turn = &large_turn});
      } catch (const TooLarge& error) {
        wasted[index] = error.actions;
        if (!options_.must_fit) refusals[index] = error.what();  // or the quick strategy has an answer
      } catch (const InputError& error) {
        refusals[index] = error.what();
      }
    });
    std::vector<const Result*> results;
    for (size_t index = 0; index < batch.size(); ++index) {
      const Lead& lead = batch[index];
      if (first_refusal_.empty()) first_refusal_ = refusals[index];
      actions_left -= kActionsOfSimulation + kActionsOfRank * shapes_[lead.candidate.shape].ranks +
                      static_cast<double>(wasted[index]);
      if (!found[index]) continue;
      actions_left -= static_cast<double>(found[index]->prediction.actions) * lead.weight();
      Result& result = results_[lead.candidate] = {lead, std::move(*found[index])};
      if (const auto known = roughness_.find(classes_of(lead)[1]); known != roughness_.end())
        result.outcome.prediction.step_seconds *= known->second;
      learn_from(result);
      results.push_back(&result);
    }
    return results;
  }

  void learn_from(const Result& result) {
    const auto& [lead, outcome, is_rough] = result;
    const double error = outcome.prediction.step_seconds / lead.estimate.seconds;
    corrections_.note(classes_of(lead), error * (outcome.fits() ? 1 : kErrorOfMisfit));
    if (outcome.fits()) least_seconds_ = std::min(least_seconds_, outcome.prediction.step_seconds);
  }

  std::vector<const Outcome*> outcomes(bool fitting) const {
    std::vector<const Outcome*> all;
    all.reserve(results_.size() + rotations_.size());
    for (const auto& [candidate, result] : results_) all.push_back(&result.outcome);
    for (const Outcome& outcome : rotations_) all.push_back(&outcome);
    std::erase_if(all, [&](const Outcome* outcome) { return outcome->fits() != fitting; });
    sort_by_preference(all);
    return all;
  }

  // The search's figures are rough, and those of the answer must not be. Where one proves too hopeful, so do
  // its like. After a few such, those that still seem faster are given up.
  void check_best() {
    for (int checked = 0;;) {
      std::vector<const Outcome*> ranked = outcomes(true);
      if (ranked.empty() && !options_.must_fit) ranked = outcomes(false);
      const auto best = std::ranges::find(results_, ranked.empty() ? nullptr : ranked.front(),
                                          [](const auto& entry) { return &entry.second.outcome; });
      if (best == results_.end() || !best->second.is_rough) break;
      if (checked >= kMostChecked) {
        results_.erase(best);
        continue;
      }
      auto& [lead, outcome, is_rough] = best->second;
      const double rough_seconds = outcome.prediction.step_seconds;
      outcome = try_choice(outcome.choice, problem_, {.threads = options_.threads});
      is_rough = false;
      checked += outcome.fits() ? 1 : 0;
      const double ratio = std::max(1.0, outcome.prediction.step_seconds / rough_seconds);
      roughness_.try_emplace(classes_of(lead)[1], 1).first->second *= ratio;
      for (auto& [candidate, other] : results_) {
        if (other.is_rough && classes_of(other.lead)[1] == classes_of(lead)[1])
          other.outcome.prediction.step_seconds *= ratio;
      }
    }
    corrections_ = {};
    least_seconds_ = HUGE_VAL;
    for (const auto& [candidate, result] : results_) learn_from(result);
  }

  void rank() {
    const std::vector<const Outcome*> fitting = outcomes(true);
    std::vector<const Outcome*> others = outcomes(false);
    findings_.simulated = std::ssize(fitting) + std::ssize(others);
    if (findings_.simulated == 0 && !first_refusal_.empty()) throw InputError("{}", first_refusal_);
    if (!options_.must_fit) {
      findings_.plans = first_of_each_kind(fitting.empty() ? others : fitting, 1);
      return;
    }
    findings_.plans = first_of_each_kind(fitting, kPlans);
    std::erase_if(others, [&](const Outcome* other) {
      return !fitting.empty() && !is_better(*other, *fitting.front());
    });
    std::ranges::stable_sort(others, {}, &Outcome::fullness);
    findings_.near_misses = first_of_each_kind(others, kNearMisses);
  }

  const Problem& problem_;
  SearchOptions options_;
  std::vector<Shape> shapes_;
  RoughCosts costs_;
  bool has_few_cards_;

  std::map<std::pair<int, Breadth>, std::vector<Lead>> first_leads_;
  std::priority_queue<Lead> leads_;
  std::set<Lead::Identity> tried_;
  std::map<Candidate, Result> results_;
  std::vector<Outcome> rotations_;
  Corrections corrections_;
  std::map<Corrections::Class, double> records_;    // the least seconds of each shape and order
  std::map<Corrections::Class, double> roughness_;  // and their checked over their rough seconds
  double least_seconds_ = HUGE_VAL;                 // of a plan that fits
  double unused_actions_ = 0;                       // by the last exploration
  bool has_skipped_ = false;                        // a lead, as too long to simulate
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
