#include "planner/expert_order.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace strata::planner {
namespace {

constexpr double kLeastRelief = 1 + 1e-9;  // more than rounding gives

// The experts that each holder has so far.
class Hands {
 public:
  Hands(std::span<const double> tokens, std::span<const Holder> holders)
      : tokens_(tokens), holders_(holders), experts_(holders.size()), sums_(holders.size()) {}

  void deal_in_order(std::span<const int32_t> order) {
    for (size_t holder = 0; const int32_t expert : order) {
      while (is_full(holder)) ++holder;
      give(holder, expert);
    }
  }

  // Each goes to the holder that it loads least.
  void deal_busiest_first() {
    std::vector<int32_t> order(tokens_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](int32_t expert) { return tokens_[expert]; });
    for (const int32_t expert : order) {
      const auto load_with = [&](size_t holder) {
        return is_full(holder) ? HUGE_VAL : load_of(holder, tokens_[expert]);
      };
      size_t best = 0;
      for (size_t holder = 1; holder < holders_.size(); ++holder)
        best = load_with(holder) < load_with(best) ? holder : best;
      give(best, expert);
    }
  }

  // Makes the exchange that relieves the busiest holder most, and says whether there was one.
  bool exchange() {
    const size_t busy = busiest();
    double least = load_of(busy) / kLeastRelief;
    int32_t *given = nullptr, *taken = nullptr;
    size_t partner = 0;
    for (size_t other = 0; other < holders_.size(); ++other) {
      for (int32_t& own : experts_[busy]) {
        for (int32_t& others : experts_[other]) {
          const double moved = tokens_[own] - tokens_[others];
          const double load = std::max(load_of(busy, -moved), load_of(other, moved));
          if (load >= least) continue;
          least = load;
          given = &own;
          taken = &others;
          partner = other;
        }
      }
    }
    if (given == nullptr) return false;
    sums_[busy] -= tokens_[*given] - tokens_[*taken];
    sums_[partner] += tokens_[*given] - tokens_[*taken];
    std::swap(*given, *taken);
    return true;
  }

  double most_load() const { return load_of(busiest()); }

  std::vector<int32_t> order() const {
    std::vector<int32_t> all;
    for (const std::vector<int32_t>& own : experts_) {
      all.insert(all.end(), own.begin(), own.end());
      std::sort(all.end() - std::ssize(own), all.end());
    }
    return all;
  }

 private:
  bool is_full(size_t holder) const { return std::ssize(experts_[holder]) == holders_[holder].experts; }

  // In tokens, for a share of 1.
  double load_of(size_t holder, double more = 0) const {
    return holders_[holder].experts == 0 ? 0 : (sums_[holder] + more) / holders_[holder].share;
  }

  size_t busiest() const {
    size_t most = 0;
    for (size_t holder = 1; holder < holders_.size(); ++holder)
      most = load_of(holder) > load_of(most) ? holder : most;
    return most;
  }

  void give(size_t holder, int32_t expert) {
    experts_[holder].push_back(expert);
    sums_[holder] += tokens_[expert];
  }

  std::span<const double> tokens_;
  std::span<const Holder> holders_;
  std::vector<std::vector<int32_t>> experts_;
  std::vector<double> sums_;  // of their tokens
};

const Stage& stage_of_layer(int64_t layer, const Layout& layout) {
  const auto segment = std::ranges::find_if(layout.segments, [&](const Segment& each) {
    return each.first_unit <= layer + 1 && layer + 1 < each.end_unit;
  });
  return layout.stages[layout.stage_of(static_cast<int>(segment - layout.segments.begin()))];
}

}  // namespace

std::vector<Holder> holders_of(int64_t experts, const Stage& stage) {
  models::ExpertShare replicas = {.degree = stage.expert, .ratios = stage.expert_shares};
  if (!replicas.ratios.empty()) replicas.ratios.resize(stage.expert);
  const auto all = static_cast<double>(std::reduce(replicas.ratios.begin(), replicas.ratios.end()));
  std::vector<Holder> holders;
  for (int replica = 0; replica < stage.expert; ++replica) {
    const double share =
        replicas.ratios.empty() ? 1.0 / stage.expert : static_cast<double>(replicas.ratios[replica]) / all;
    for (int index = 0; index < stage.tensor; ++index) {
      const models::TensorShare rank = {index, stage.tensor};
      holders.push_back({rank.of(replicas.of(experts, replica).count).count, share / stage.tensor});
    }
  }
  return holders;
}

double busiest_load(std::span<const double> tokens, std::span<const int32_t> order,
                    std::span<const Holder> holders) {
  Hands hands(tokens, holders);
  hands.deal_in_order(order);
  const double all = std::reduce(tokens.begin(), tokens.end());
  return all > 0 ? hands.most_load() / all : 1;
}

std::vector<int32_t> deal_experts(std::span<const double> tokens, std::vector<int32_t> order,
                                  std::span<const Holder> holders) {
  Hands changed(tokens, holders), anew(tokens, holders);
  changed.deal_in_order(order);
  anew.deal_busiest_first();
  double least = changed.most_load();
  for (Hands* hands : {&changed, &anew}) {
    while (hands->exchange()) {
    }
    if (hands->most_load() * kLeastRelief >= least) continue;
    least = hands->most_load();
    order = hands->order();
  }
  return order;
}

std::optional<Dealing> deal_experts(const std::vector<std::vector<double>>& tokens, const ExpertOrder& order,
                                    const Model& model, const Layout& layout) {
  const auto is_for = [](const std::vector<double>& own, const models::RouterLoads& router) {
    return std::ssize(own) == router.experts;
  };
  if (tokens.empty() || !std::ranges::equal(tokens, model.routers, is_for)) return {};
  Dealing dealing = {.load_before = 0, .load_after = 0};
  const auto layers = static_cast<double>(tokens.size());
  for (size_t number = 0; number < tokens.size(); ++number) {
    const models::RouterLoads& router = model.routers[number];
    const std::vector<Holder> holders = holders_of(router.experts, stage_of_layer(router.layer, layout));
    std::vector<int32_t> before(router.experts);
    std::iota(before.begin(), before.end(), 0);
    if (!order.empty()) before = order[number];
    dealing.order.push_back(deal_experts(tokens[number], before, holders));
    dealing.load_before += busiest_load(tokens[number], before, holders) / layers;
    dealing.load_after += busiest_load(tokens[number], dealing.order.back(), holders) / layers;
  }
  if (std::ranges::all_of(dealing.order, std::ranges::is_sorted)) dealing.order.clear();
  return dealing;
}

}  // namespace strata::planner
