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

constexpr size_t kMostTeams = 2;
constexpr int64_t kTurnsOfRank = 4;  // which keep idle time low
constexpr int kMostRetreats = 3;

// Over its compute alone: no plan takes less than the first, and one within the second is not worth
// bettering.
constexpr double kLeastOverhead = 1.03, kGoodEnough = 1.15;

bool is_allowed(const Problem& problem) {
  const Given& given = problem.given;
  return problem.may_rotate && given.order.value_or(Order::round_robin) == Order::round_robin &&
         given.stages.empty() && given.data <= 1 && given.tensor <= 1 && given.zero <= 0 &&
         given.shard_group <= 1 && given.virtual_stages <= 1;
}

class Rotations {
 public:
  Rotations(const Problem& problem, const Cluster& cluster, double seconds, const SimulationOptions& options)
      : problem_(problem),
        given_(problem.given),
        cluster_(cluster),
        slots_(cluster.slots()),
        costs_(problem, cluster, slots_, no_shapes_),
        best_seconds_(seconds),
        options_(options) {}

  std::vector<Outcome> run() && {
    std::multimap<double, std::vector<int>> ranked;
    for (const std::vector<int>& team : teams()) ranked.emplace(least_seconds(team), team);
    size_t tried = 0;
    for (const auto& [seconds, team] : ranked) {
      if (tried++ == kMostTeams || kLeastOverhead * seconds > best_seconds_) break;
      try {
        explore(team, seconds);
      } catch (const InputError&) {
        if (given_.order) throw;
      }
    }
    return std::move(outcomes_);
  }

 private:
  double speed_of(int slot) const { return arithmetic_of(*slots_[slot].card, problem_.dtype).products; }

  // Of each kind of node: all cards, and then without the slowest kinds in turn.
  std::set<std::vector<int>> teams() const {
    std::set<std::vector<int>> all;
    std::set<int> seen;
    for (int first = 0; first < std::ssize(slots_); ++first) {
      if (slots_[first].local > 0 || !seen.insert(slots_[first].pool).second) continue;
      std::vector<int> cards(slots_[first].group->cards.size());
      std::iota(cards.begin(), cards.end(), first);
      if (!given_.has_layout())
        std::ranges::stable_sort(cards, std::greater(), [&](int slot) { return speed_of(slot); });
      for (int count = given_.order ? 1 : 2; count <= std::ssize(cards); ++count) {
        const bool ends_kind =
            count == std::ssize(cards) || speed_of(cards[count]) < speed_of(cards[count - 1]);
        if (given_.pipeline ? count != *given_.pipeline : !ends_kind) continue;
        if (problem_.uses_all_cards && count < std::ssize(slots_)) continue;
        std::vector<int> team(cards.begin(), cards.begin() + count);
        std::sort(team.begin(), team.end());
        all.insert(std::move(team));
      }
      if (given_.has_layout()) break;
    }
    return all;
  }

  // On GPUs, what is kept must cross to another card, which takes longer than computing it again.
  Settings first_settings(const std::vector<int>& team) const {
    const int64_t usual = std::clamp<int64_t>(problem_.sequences / (kTurnsOfRank * std::ssize(team)), 1,
                                              problem_.most_micro_batch);
    const bool is_cpu = slots_[team.front()].card->is_cpu();
    return {.shard_group = given_.shard_group.value_or(0),
            .sequence = given_.sequence.value_or(true),
            .order = Order::round_robin,
            .wave = given_.wave.value_or(0),
            .micro_batch = given_.micro_batch.value_or(usual),
            .recompute = given_.recompute.value_or(is_cpu ? Recompute::none : Recompute::full),
            .offloads = true};
  }

  // Each card gets as much work as the others.
  double least_seconds(const std::vector<int>& team) {
    const Settings settings = first_settings(team);
    const Shape::Band slowest = {.slot =
                                     std::ranges::min(team, {}, [&](int slot) { return speed_of(slot); })};
    return costs_.turn_seconds(slowest, 0, 1, settings, settings.micro_batch).at(problem_.layers) *
           static_cast<double>(problem_.sequences) /
           static_cast<double>(settings.micro_batch * std::ssize(team));
  }

  // Until a plan fits, gives way to memory. From then on, shortens the waves while that is faster, as it is
  // if it keeps activations on the card.
  void explore(const std::vector<int>& team, double least) {
    Choice choice = {.settings = first_settings(team)};
    for (const int slot : team) choice.stages.push_back({0, {slot}, 1, {1}, {1}});
    Settings& settings = choice.settings;
    if (settings.wave == 0) settings.wave = problem_.scenario(choice).plan.layout.wave;
    double own_best = HUGE_VAL;
    for (int retreats = 0; retreats <= kMostRetreats; ++retreats) {
      const Outcome& outcome = outcomes_.emplace_back(try_choice(choice, problem_, cluster_, options_));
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
  const Cluster& cluster_;
  std::vector<Slot> slots_;
  std::vector<Shape> no_shapes_;
  RoughCosts costs_;
  double best_seconds_;
  SimulationOptions options_;
  std::vector<Outcome> outcomes_;
};

}  // namespace

std::vector<Outcome> try_rotations(const Problem& problem, const Cluster& cluster, double seconds,
                                   const SimulationOptions& options) {
  return is_allowed(problem) ? Rotations(problem, cluster, seconds, options).run() : std::vector<Outcome>();
}

}  // namespace strata::planner
