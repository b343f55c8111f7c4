#include "parallel/round_robin/plan_rotation.h"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>

#include "core/tensor.h"
#include "parallel/round_robin/rotation.h"

namespace strata::inline parallel {
namespace {

constexpr double kLargestSegment = 1.25;       // of the costliest unit's cost
constexpr int kTimedWavesPerRank = 4;          // later ones repeat the pattern
constexpr double kGoodEnough = 0.97;           // of the best efficiency
constexpr int64_t kMostTimedPasses = 1 << 20;  // a few milliseconds
constexpr double kSameTime = 1e-9;             // relative
constexpr double kNever = std::numeric_limits<double>::infinity();

// A micro-batch takes a *path*: all units forward, and then all but the head backward. Cuts are the places on
// it where segments end, from 0 to its length.
using Cuts = std::vector<int>;

struct Candidate {
  Cuts cuts;
  double time = 0;  // of a step
};

class Cutter {
 public:
  explicit Cutter(const Plan& plan)
      : plan_(plan), units_(plan.unit_count()), ranks_(plan.layout.stage_count()) {
    const bool trains = plan.purpose == Purpose::train;
    const std::vector<UnitCost>& units = plan.models.front().units;
    const auto pass = [&](double cost) {
      costs_before_.push_back(costs_before_.back() + cost);
      largest_ = std::max(largest_, kLargestSegment * cost);
    };
    for (const UnitCost& unit : units) pass(forward_cost(unit, trains));
    for (int unit = units_ - 2; trains && unit >= 0; --unit)
      pass(backward_cost(units[unit], plan.recompute[unit]));
    micro_batches_ = static_cast<int>(
        std::min<int64_t>(plan.micro_batches, int64_t{kTimedWavesPerRank} * ranks_ * plan.layout.wave));

    search();
  }

  double efficiency() const {
    return best_.time > 0 ? costs_before_.back() * micro_batches_ / ranks_ / best_.time : 1;
  }

  void apply(Layout& layout) const {
    layout.segments.clear();
    layout.backward_segments = 0;
    for (size_t i = 1; i < best_.cuts.size(); ++i) {
      const int from = best_.cuts[i - 1], to = best_.cuts[i];
      layout.segments.push_back(to <= units_ ? Segment{from, to} : Segment{length() - to, length() - from});
      if (to > units_) ++layout.backward_segments;
    }
  }

 private:
  int length() const { return static_cast<int>(costs_before_.size()) - 1; }

  // Within a wave pass, the ends of micro-batches are a convex function of their number. So only the first
  // and the last can hold the next wave pass up.
  double step_time(const Cuts& cuts) {
    timed_passes_ += std::ssize(cuts) * divide_up(micro_batches_, plan_.layout.wave);
    std::vector<double> free_at(ranks_);
    int rank = 0;
    for (int first = 0; first < micro_batches_; first += plan_.layout.wave) {
      const int wave = std::min(plan_.layout.wave, micro_batches_ - first);
      double first_end = 0, last_end = 0;
      for (size_t i = 1; i < cuts.size(); ++i, rank = (rank + 1) % ranks_) {
        const double cost = costs_before_[cuts[i]] - costs_before_[cuts[i - 1]];
        if (cuts[i] <= cuts[i - 1] || cost > largest_) return kNever;
        const double start = std::max(first_end, free_at[rank]);
        first_end = start + cost;
        free_at[rank] = last_end = std::max(start + wave * cost, last_end + cost);
      }
    }
    return *std::max_element(free_at.begin(), free_at.end());
  }

  // Refines the most promising starts, for as long as the effort allows. Of equally fast cuts it keeps the
  // fewest, which send the least.
  void search() {
    Cuts finest(costs_before_.size());  // which are always allowed
    std::iota(finest.begin(), finest.end(), 0);
    std::vector<Candidate> starts = {{finest, step_time(finest)}};
    for (int parts = 1; parts <= units_ - 2; ++parts) add_even_cuts(starts, parts);
    std::ranges::stable_sort(starts, {}, &Candidate::time);

    best_ = starts.front();
    timed_passes_ = 0;
    for (Candidate& candidate : starts) {
      while (timed_passes_ < kMostTimedPasses && refine(candidate)) {
      }
      const double margin = candidate.cuts.size() < best_.cuts.size() ? kSameTime : -kSameTime;
      if (candidate.time <= best_.time * (1 + margin)) best_ = candidate;
    }
  }

  // Adds `parts` segments over the blocks at [first, first + blocks). The last ends at `end`.
  static void cut_evenly(Cuts& cuts, int first, int blocks, int parts, int end) {
    for (int part = 1; part < parts; ++part) cuts.push_back(first + blocks * part / parts);
    cuts.push_back(end);
  }

  // With so many backward segments, and forward ones of about their cost. A light head takes some blocks
  // along.
  void add_even_cuts(std::vector<Candidate>& starts, int parts) {
    const int blocks = units_ - 2;
    const double forward = costs_before_[units_ - 1], head = costs_before_[units_] - forward;
    const bool trains = length() > units_;
    const double target = (trains ? costs_before_.back() - costs_before_[units_] : forward) / parts;
    if (target > largest_ || forward == 0) return;
    const int rest = blocks - std::clamp(static_cast<int>((target - head) / forward * blocks), 0, blocks - 1);
    const auto even = static_cast<int>(costs_before_[rest + 1] / target);
    for (int count = std::max(1, even - 2); count <= std::min(rest, even + 3); ++count) {
      Cuts cuts = {0};
      cut_evenly(cuts, 1, rest, count, rest + 1);
      cuts.push_back(units_);
      if (trains) cut_evenly(cuts, units_, blocks, parts, length());
      if (const double time = step_time(cuts); time < kNever) starts.push_back({cuts, time});
    }
  }

  // Moves each cut by a unit, where that helps.
  bool refine(Candidate& candidate) {
    const double before = candidate.time;
    for (size_t i = 1; i + 1 < candidate.cuts.size() && timed_passes_ < kMostTimedPasses; ++i) {
      for (const int step : {-1, 1}) {
        if (candidate.cuts[i] == units_) continue;
        Cuts moved = candidate.cuts;
        moved[i] += step;
        if (const double time = step_time(moved); time < candidate.time * (1 - kSameTime))
          candidate = {moved, time};
      }
    }
    return candidate.time < before;
  }

  const Plan& plan_;
  int units_, ranks_;
  int micro_batches_ = 0;                   // those that are timed
  std::vector<double> costs_before_ = {0};  // each place of the path
  double largest_ = 0;                      // cost of a segment
  int64_t timed_passes_ = 0;
  Candidate best_;
};

// Each group goes to the rank that owns least among those that compute some of its gradient, largest first.
// In a step of one wave, only a tied matrix's gradient then travels.
std::vector<int> choose_owners(const Plan& plan) {
  const ModelCost& model = plan.models.front();
  const Rotation rotation(plan);
  const int ranks = plan.layout.stage_count();
  const int64_t end = std::min<int64_t>(plan.micro_batches, int64_t{ranks} * plan.layout.wave);
  std::vector<std::vector<int>> candidates(model.groups.size());
  for (int unit = 0; unit < plan.unit_count(); ++unit) {
    for (const int group : model.units[unit].groups) {
      for (int first = 0; first < end; first += plan.layout.wave)
        candidates[group].push_back(rotation.rank_of(rotation.backward_segment(unit), first));
    }
  }

  std::vector<int> groups(model.groups.size()), owners(groups.size());
  std::iota(groups.begin(), groups.end(), 0);
  std::ranges::stable_sort(groups, std::greater(), [&](int group) { return model.groups[group].elements; });
  std::vector<int64_t> owned(ranks);
  for (const int group : groups) {
    owners[group] = std::ranges::min(candidates[group], {}, [&](int rank) { return owned[rank]; });
    owned[owners[group]] += model.groups[group].elements;
  }
  return owners;
}

}  // namespace

void plan_rotation(Plan& plan) {
  Cutter(plan).apply(plan.layout);
  plan.layout.owners = choose_owners(plan);
}

double rotation_efficiency(const Plan& plan) {
  return Cutter(plan).efficiency();
}

std::vector<int> rotation_waves(Plan plan, int shortest) {
  const auto wave_for = [&](int64_t count) { return static_cast<int>(divide_up(plan.micro_batches, count)); };
  std::map<int, double, std::greater<>> efficiencies;
  double best = 0;
  for (int count = 1; count <= 2 * plan.layout.stage_count(); ++count) {
    plan.layout.wave = wave_for(count);
    if (efficiencies.contains(plan.layout.wave) || (count > 1 && plan.layout.wave < shortest)) continue;
    best = std::max(best, efficiencies[plan.layout.wave] = rotation_efficiency(plan));
  }
  const auto is_good = [&](const auto& entry) { return entry.second >= kGoodEnough * best; };
  std::vector<int> waves = {std::find_if(efficiencies.begin(), efficiencies.end(), is_good)->first};
  while (waves.back() > 1) waves.push_back(wave_for(divide_up(plan.micro_batches, waves.back() / 2)));
  return waves;
}

}  // namespace strata::inline parallel
