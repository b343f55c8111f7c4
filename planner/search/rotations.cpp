#include "planner/search/rotations.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <set>

#include "core/error.h"
#include "core/tensor.h"
#include "planner/search/rough_costs.h"

namespace strata::planner {
namespace {

constexpr size_t kMostCardSets = 2;
constexpr int64_t kTurnsOfRank = 4;  // which keep idle time low
constexpr int kMostRetreats = 3;

// Over its compute alone: no plan takes less than the first, and one within the second is not worth
// bettering.
constexpr double kLeastOverhead = 1.03, kGoodEnough = 1.15;

bool is_allowed(const Problem& problem) {
  const Given& given = problem.given;
  return problem.job.offload.parameters.value_or(Tier::host) == Tier::host &&
         given.order.value_or(Order::round_robin) == Order::round_robin && given.stages.empty() &&
         given.data <= 1 && given.tensor <= 1 && given.zero <= 0 && given.shard_group <= 1 &&
         given.virtual_stages <= 1;
}

class Rotations {
 public:
  Rotations(const Problem& problem, double seconds, const SimulationOptions& options)
      : problem_(problem),
        given_(problem.given),
        workers_(problem.workers),
        costs_(problem, no_shapes_),
        best_seconds_(seconds),
        options_(options) {}

  std::vector<Outcome> run() && {
    std::multimap<double, std::vector<int>> ranked;
    for (const std::vector<int>& chosen : card_sets()) ranked.emplace(least_seconds(chosen), chosen);
    size_t tried = 0;
    for (const auto& [seconds, chosen] : ranked) {
      if (tried++ == kMostCardSets || kLeastOverhead * seconds > best_seconds_) break;
      try {
        explore(chosen, seconds);
      } catch (const InputError&) {
        if (given_.order) throw;
      }
    }
    return std::move(outcomes_);
  }

 private:
  double speed_of(int worker) const { return arithmetic_of(*workers_[worker].card, problem_.dtype).products; }

  // Of each kind of node: all cards, and then without the slowest kinds in turn.
  std::set<std::vector<int>> card_sets() const {
    std::set<std::vector<int>> all;
    std::set<int> seen;
    for (int first = 0; first < std::ssize(workers_); ++first) {
      if (workers_[first].local > 0 || !seen.insert(workers_[first].pool).second) continue;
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

  // On GPUs, what is kept must cross to another card, which takes longer than computing it again.
  Settings first_settings(const std::vector<int>& chosen) const {
    const int64_t usual = std::clamp<int64_t>(problem_.sequences / (kTurnsOfRank * std::ssize(chosen)), 1,
                                              problem_.most_micro_batch);
    const bool is_cpu = workers_[chosen.front()].card->is_cpu();
    return {.shard_group = given_.shard_group.value_or(0),
            .sequence = given_.sequence.value_or(true),
            .order = Order::round_robin,
            .wave = given_.wave.value_or(0),
            .micro_batch = given_.micro_batch.value_or(usual),
            .recompute = given_.recompute.value_or(is_cpu ? Recompute::none : Recompute::full),
            .offloading = Offloading::all};
  }

  // Each card gets as much work as the others.
  double least_seconds(const std::vector<int>& chosen) {
    const Settings settings = first_settings(chosen);
    const Shape::Band slowest = {
        .worker = std::ranges::min(chosen, {}, [&](int worker) { return speed_of(worker); })};
    return costs_.turn_seconds(slowest, 0, 1, settings, settings.micro_batch).at(problem_.layers) *
           static_cast<double>(problem_.sequences) /
           static_cast<double>(settings.micro_batch * std::ssize(chosen));
  }

  // Until a plan fits, gives way to memory. From then on, shortens the waves while that is faster, as it is
  // if it keeps activations on the card.
  void explore(const std::vector<int>& chosen, double least) {
    Choice choice = {.settings = first_settings(chosen)};
    for (const int worker : chosen) choice.stages.push_back({0, {worker}, 1, {1}, {1}});
    Settings& settings = choice.settings;
    if (settings.wave == 0) settings.wave = problem_.waves(choice).front();
    double own_best = HUGE_VAL;
    for (int retreats = 0; retreats <= kMostRetreats; ++retreats) {
      const Outcome& outcome = outcomes_.emplace_back(try_choice(choice, problem_, options_));
      const double seconds = outcome.prediction.step_seconds;
      if (outcome.fits()) {
        best_seconds_ = std::min(best_seconds_, seconds);
        if (seconds >= std::exchange(own_best, seconds) || seconds < kGoodEnough * least) return;
      }
      if (!outcome.fits() && !given_.recompute && settings.recompute != Recompute::full) {
        settings.recompute = Recompute::full;
      } else if (!outcome.fits() && !given_.micro_batch && settings.micro_batch > 1) {
        settings.micro_batch = 1;
      } else if (!given_.wave && settings.wave > 1) {
        settings.wave = static_cast<int>(divide_up(settings.wave, outcome.fits() ? 2 : 4));
      } else {
        return;
      }
    }
  }

  const Problem& problem_;
  const Given& given_;
  const std::vector<Worker>& workers_;
  std::vector<Shape> no_shapes_;
  RoughCosts costs_;
  double best_seconds_;
  SimulationOptions options_;
  std::vector<Outcome> outcomes_;
};

}  // namespace

std::vector<Outcome> try_rotations(const Problem& problem, double seconds, const SimulationOptions& options) {
  return is_allowed(problem) ? Rotations(problem, seconds, options).run() : std::vector<Outcome>();
}

}  // namespace strata::planner
