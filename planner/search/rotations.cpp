#include "planner/search/rotations.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "core/error.h"
#include "core/tensor.h"
#include "planner/search/ranking.h"
#include "planner/search/rough_costs.h"

namespace strata::planner {
namespace {

constexpr size_t kMostCardSets = 2;
constexpr int64_t kTurnsOfRank = 4;       // which keep idle time low
constexpr double kLeastOverhead = 1.02;   // of a plan over its compute alone
constexpr double kMayBePreferred = 1.03;  // to the fastest plan, by sort_by_preference

bool is_allowed(const Problem& problem) {
  const Given& given = problem.given;
  return problem.job.offload.parameters.value_or(Tier::host) == Tier::host &&
         given.order.value_or(Order::round_robin) == Order::round_robin && given.stages.empty() &&
         given.data <= 1 && given.tensor <= 1 && given.expert <= 1 && given.zero <= 0 &&
         given.shard_group <= 1 && given.virtual_stages <= 1 &&
         problem.job.parallel.transport == Transport::fp32;
}

class Rotations {
 public:
  Rotations(const Problem& problem, double seconds, double actions, const SimulationOptions& options)
      : problem_(problem),
        given_(problem.given),
        workers_(problem.workers),
        costs_(problem, no_shapes_),
        best_seconds_(seconds),
        actions_left_(actions),
        options_(options) {}

  std::vector<Outcome> run() && {
    const double rival_seconds = best_seconds_;
    std::multimap<double, std::vector<int>> ranked;
    for (const std::vector<int>& chosen : card_sets())
      ranked.emplace(least_seconds(chosen, first_settings(chosen)), chosen);
    size_t tried = 0;
    for (const auto& [seconds, chosen] : ranked) {
      if (tried++ == kMostCardSets) break;
      try {
        explore(chosen);
      } catch (const InputError&) {
        if (given_.order && outcomes_.empty()) throw;
      }
    }
    check_memory(rival_seconds);
    return std::move(outcomes_);
  }

 private:
  // Exploring counts memory roughly, which will not do for a plan that may be the answer.
  void check_memory(double best_seconds) {
    std::ranges::stable_sort(outcomes_, is_better);
    for (Outcome& outcome : outcomes_) {
      if (outcome.prediction.step_seconds > kMayBePreferred * best_seconds) break;
      if (!outcome.fits() && best_seconds_ < HUGE_VAL) continue;
      outcome = try_choice(outcome.choice, problem_, options_);
      if (outcome.fits()) best_seconds = std::min(best_seconds, outcome.prediction.step_seconds);
    }
  }

  double speed_of(int worker) const { return arithmetic_of(*workers_[worker].card, problem_.dtype).products; }

  // Of each kind of node: all cards, and then without the slowest kinds in turn.
  std::set<std::vector<int>> card_sets() const {
    std::set<std::vector<int>> all;
    std::set<int> seen;
    for (int first = 0; first < std::ssize(workers_); ++first) {
      const bool starts_node = first == 0 || workers_[first - 1].node != workers_[first].node;
      if (!starts_node || !seen.insert(workers_[first].pool).second) continue;
      std::vector<int> cards;
      for (int worker = first; worker < std::ssize(workers_); ++worker) {
        if (workers_[worker].node == workers_[first].node) cards.push_back(worker);
      }
      if (!given_.has_layout())
        std::ranges::stable_sort(cards, std::greater(), [&](int worker) { return speed_of(worker); });
      for (int count = given_.order ? 1 : 2; count <= std::ssize(cards); ++count) {
        const bool ends_kind =
            count == std::ssize(cards) || speed_of(cards[count]) < speed_of(cards[count - 1]);
        if (given_.pipeline ? count != *given_.pipeline : !ends_kind) continue;
        if (problem_.uses_all_cards && count < std::ssize(workers_)) continue;
        std::vector<int> chosen(cards.begin(), cards.begin() + count);
        std::sort(chosen.begin(), chosen.end());
        all.insert(std::move(chosen));
      }
      if (given_.has_layout()) break;
    }
    return all;
  }

  // A wave of 0 is the one with the least idle time.
  Settings first_settings(const std::vector<int>& chosen) const {
    const int64_t usual = std::clamp<int64_t>(problem_.sequences / (kTurnsOfRank * std::ssize(chosen)), 1,
                                              problem_.most_micro_batch);
    return {.shard_group = given_.shard_group.value_or(0),
            .sequence = given_.sequence.value_or(true),
            .order = Order::round_robin,
            .wave = given_.wave.value_or(0),
            .micro_batch = given_.micro_batch.value_or(usual),
            .recompute = given_.recompute.value_or(problem_.on_cpus ? Recompute::none : Recompute::full),
            .offloading = Offloading::all};
  }

  // Each card gets as much work as the others.
  double least_seconds(const std::vector<int>& chosen, const Settings& settings) {
    const Shape::Band slowest = {
        .worker = std::ranges::min(chosen, {}, [&](int worker) { return speed_of(worker); })};
    return costs_.turn_seconds(slowest, 0, 1, settings, settings.micro_batch).at(problem_.layers) *
           static_cast<double>(problem_.sequences) /
           static_cast<double>(settings.micro_batch * std::ssize(chosen));
  }

  // The likeliest to gain come last. Shorter waves keep activations on the card.
  std::vector<Settings> neighbours_of(const Settings& own, bool fits) const {
    std::vector<Settings> all;
    const auto add = [&](auto member, auto value) { all.emplace_back(own).*member = value; };
    if (fits && own.micro_batch * 2 <= problem_.most_micro_batch)
      add(&Settings::micro_batch, own.micro_batch * 2);
    if (fits) add(&Settings::wave, own.wave * 2);
    add(&Settings::micro_batch, fits ? divide_up(own.micro_batch, 2) : 1);
    add(&Settings::wave, static_cast<int>(divide_up(own.wave, fits ? 2 : 4)));
    add(&Settings::recompute, fits ? Recompute::selective : Recompute::full);
    if (fits) add(&Settings::recompute, Recompute::none);
    std::erase_if(all, [&](const Settings& each) { return !given_.allows(each); });
    return all;
  }

  // Until a plan fits, gives way to memory. From then on, climbs while a neighbour is faster.
  void explore(const std::vector<int>& chosen) {
    Choice choice;
    for (const int worker : chosen) choice.stages.push_back({0, {worker}, 1, {1}, {1}});
    std::vector<Settings> next(2, first_settings(chosen));
    next.front().recompute = given_.recompute.value_or(Recompute::none);  // if the other cannot win
    std::set<Settings> tried;
    SimulationOptions rough = options_;
    rough.is_memory_rough = true;
    for (double own_best = HUGE_VAL; !next.empty() && (actions_left_ > 0 || best_seconds_ == HUGE_VAL);) {
      Settings& settings = choice.settings = next.back();
      next.pop_back();
      if (kLeastOverhead * least_seconds(chosen, settings) > best_seconds_) continue;
      if (settings.wave == 0) settings.wave = problem_.waves(choice).front();
      if (!tried.insert(settings).second) continue;
      const Outcome& outcome = outcomes_.emplace_back(try_choice(choice, problem_, rough));
      actions_left_ -= static_cast<double>(outcome.prediction.actions);
      const double seconds = outcome.fits() ? outcome.prediction.step_seconds : HUGE_VAL;
      if (own_best < HUGE_VAL && seconds >= own_best) continue;
      own_best = seconds;
      best_seconds_ = std::min(best_seconds_, seconds);
      next = neighbours_of(settings, outcome.fits());
    }
  }

  const Problem& problem_;
  const Given& given_;
  const std::vector<Worker>& workers_;
  std::vector<Shape> no_shapes_;
  RoughCosts costs_;
  double best_seconds_, actions_left_;
  SimulationOptions options_;
  std::vector<Outcome> outcomes_;
};

}  // namespace

std::vector<Outcome> try_rotations(const Problem& problem, double seconds, double actions,
                                   const SimulationOptions& options) {
  return is_allowed(problem) ? Rotations(problem, seconds, actions, options).run() : std::vector<Outcome>();
}

}  // namespace strata::planner
