#include "planner/search/balance.h"

#include <algorithm>
#include <queue>

#include "core/tensor.h"

namespace strata::planner {
namespace {

constexpr int64_t kStateShareSteps = 32;

// Each band's share is the micro-batches of one of its replicas, when each goes to who would end it first.
void share_batch(Candidate& candidate, RoughCosts& costs) {
  const Problem& problem = costs.problem();
  const Settings& settings = candidate.settings;
  const Shape& shape = costs.shape(candidate.shape);
  const auto count = static_cast<int>(shape.stages.size());
  const bool is_listed = !problem.given.stages.empty();
  const int64_t wanted = divide_up(problem.sequences, settings.micro_batch);
  for (int number = 0; number < count; ++number) {
    const std::vector<Shape::Band>& bands = shape.stages[number].bands;
    const std::vector<int64_t> even(bands.size(), 1);
    Candidate::Stage& stage = candidate.stages.emplace_back(Candidate::Stage{0, even, even});
    if (is_listed) {
      const Choice::Stage& listed = problem.given.stages[number];
      stage.batch_shares = listed.batch_shares;
      for (size_t band = 0; band < bands.size(); ++band)
        stage.state_shares[band] = listed.state_shares[band * listed.tensor];
    }
    const bool works_in_step = settings.expert > 1 && !has_one_expert_group(settings, shape);
    if (is_listed || shape.is_even || bands.size() == 1 || works_in_step) continue;

    std::vector<double> seconds;
    double speed = 0;
    for (const Shape::Band& band : bands)
      speed +=
          band.replicas /
          seconds.emplace_back(costs.turn_seconds(band, number, count, settings, settings.micro_batch).each);
    int64_t dealt = 0;
    for (size_t band = 0; band < bands.size(); ++band) {
      stage.batch_shares[band] = static_cast<int64_t>(static_cast<double>(wanted) / speed / seconds[band]);
      dealt += stage.batch_shares[band] * bands[band].replicas;
    }
    while (dealt < wanted) {
      const auto end_of = [&](size_t band) {
        return static_cast<double>(stage.batch_shares[band] + 1) * seconds[band];
      };
      size_t first = 0;
      for (size_t band = 1; band < bands.size(); ++band) first = end_of(band) < end_of(first) ? band : first;
      ++stage.batch_shares[first];
      dealt += bands[first].replicas;
    }
  }
}

// Each block goes to the stage that it loads least.
bool deal_layers(Candidate& candidate, const Sketch& sketch, const Problem& problem, const Shape& shape) {
  const Settings& settings = candidate.settings;
  const auto count = static_cast<int>(shape.stages.size());
  const int segments = settings.order == Order::interleaved || settings.order == Order::layer_major
                           ? std::max(settings.virtual_stages, 1)
                           : 1;
  if (count * segments > problem.layers + 2) return false;
  if (!problem.given.stages.empty() && problem.given.stages.front().layers >= 0) {
    for (int number = 0; number < count; ++number)
      candidate.stages[number].layers = problem.given.stages[number].layers;
    return true;
  }
  if (shape.is_even || count == 1) {
    const std::vector<int> blocks = balance_stages(problem.whole_cost().units, count, segments);
    for (int number = 0; number < count; ++number) candidate.stages[number].layers = blocks[number];
    return true;
  }

  using Offer = std::tuple<double, double, int>;
  std::priority_queue<Offer, std::vector<Offer>, std::greater<>> offers;
  const auto offer = [&](int number) {
    const Sketch::Load load = sketch.load_of(number, candidate.stages[number].layers + 1, false);
    offers.emplace(load.unplaced, load.seconds, -number);
  };
  int left = problem.layers;
  for (int number = 0; number < count; ++number) {
    left -= candidate.stages[number].layers = fewest_blocks(number, count, segments);
    offer(number);
  }
  for (; left > 0; --left) {
    const int number = -std::get<int>(offers.top());
    offers.pop();
    ++candidate.stages[number].layers;
    offer(number);
  }
  return true;
}

// Even shares move fastest. Where they do not fit, each rank's follows the memory that it has left.
void share_state(Candidate& candidate, const Sketch& sketch) {
  for (int number = 0; number < std::ssize(candidate.stages); ++number) {
    Candidate::Stage& stage = candidate.stages[number];
    if (sketch.load_of(number, stage.layers, true).fullness <= 1) continue;
    const std::vector<double> left = sketch.room_for_state(number);
    const double most = std::ranges::max(left);
    for (size_t band = 0; most > 0 && band < left.size(); ++band)
      stage.state_shares[band] = static_cast<int64_t>(left[band] / most * kStateShareSteps);
  }
}

}  // namespace

std::optional<Estimate> balance(Candidate& candidate, RoughCosts& costs,
                                std::span<const double> memory_ratios) {
  const Problem& problem = costs.problem();
  const Shape& shape = costs.shape(candidate.shape);
  // The engine deals an even shape's layers itself, and that depends on the settings.
  if (shape.is_even) candidate.stages.clear();
  for (Candidate::Stage& stage : candidate.stages) stage.spared = {};
  const bool is_blank = candidate.stages.empty();
  if (!is_blank && !normalize(candidate, problem, shape)) return {};
  if (candidate.settings.order != Order::layer_major) candidate.settings.wave = 1;

  if (is_blank) share_batch(candidate, costs);
  const Sketch sketch(costs, candidate, memory_ratios);
  if (is_blank && !deal_layers(candidate, sketch, problem, shape)) return {};
  if (is_blank && sketch.shares_state_freely()) share_state(candidate, sketch);
  if (!normalize(candidate, problem, shape)) return {};
  if (!problem.given.recompute && candidate.settings.offloading <= Offloading::optimizer) {
    int spared = 0;
    for (int number = 0; number < std::ssize(candidate.stages); ++number)
      spared += (candidate.stages[number].spared = sketch.best_sparing(number)).blocks;
    if (spared == problem.layers) return {};  // another candidate recomputes less to begin with
  }
  Estimate found = sketch.estimate();
  // It asks for no more offloading than it seems to need.
  const bool is_resident = !problem.must_offload && found.fullness <= 1;
  Offloading& offloading = candidate.settings.offloading;
  offloading =
      is_resident ? Offloading::none : std::min(offloading, std::max(found.reach, Offloading::optimizer));
  return found;
}

}  // namespace strata::planner
