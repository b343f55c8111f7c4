// Dealing experts by their load.

#include "planner/expert_order.h"

#include <cmath>
#include <numeric>

#include "core/random.h"
#include "engine/folder/routing_record.h"
#include "tests/planner/planning.h"

namespace strata::planner {
namespace {

constexpr std::string_view kFourL4s = "nodes: [{gpu: L4, gpus: 4}]";

double most_over_share(const std::vector<double>& tokens, const std::vector<int32_t>& order,
                       const std::vector<Holder>& holders) {
  double most = 0;
  for (size_t place = 0; const Holder& holder : holders) {
    double sum = 0;
    for (int64_t count = 0; count < holder.experts; ++count) sum += tokens[order[place++]];
    if (sum > 0) most = std::max(most, sum / holder.share);
  }
  return most / std::reduce(tokens.begin(), tokens.end());
}

std::vector<int32_t> in_order(int64_t experts) {
  std::vector<int32_t> order(experts);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

// Up to eight experts, against every order.
TEST(DealingExperts, GivesAPermutationThatIsNeverWorseAndNearlyTheBest) {
  const uint64_t key = random_key(7, "experts");
  uint64_t draws = 0;
  const auto below = [&](uint64_t end) { return static_cast<int>(random_bits(key, draws++) % end); };
  int enumerated = 0, best = 0;
  for (int round = 0; round < 300; ++round) {
    SCOPED_TRACE(round);
    const int experts = round % 2 == 0 ? 4 + below(5) : 9 + below(248);
    Stage stage = {.tensor = 1 + below(2), .expert = 1 + below(4)};
    for (int replica = 0; round % 3 == 0 && replica < stage.expert; ++replica)
      stage.expert_shares.push_back(below(3) + (replica == 0 ? 1 : 0));
    std::vector<double> tokens(experts);
    for (double& count : tokens) count = std::floor(std::pow(below(1000) / 100.0, 1 + round % 4));
    tokens[below(experts)] += 1;

    const std::vector<Holder> holders = holders_of(experts, stage);
    std::vector<int32_t> order = in_order(experts);
    const std::vector<int32_t> dealt = deal_experts(tokens, order, holders);
    ASSERT_TRUE(std::ranges::is_permutation(dealt, order));
    const double load = most_over_share(tokens, dealt, holders);
    EXPECT_NEAR(busiest_load(tokens, dealt, holders), load, 1e-9);
    EXPECT_LE(load, most_over_share(tokens, order, holders));
    EXPECT_EQ(deal_experts(tokens, dealt, holders), dealt);
    if (experts >= 128 && stage.expert_shares.empty()) {
      EXPECT_LT(load, 1.005);
    }
    if (experts > 8) continue;
    double least = HUGE_VAL;
    do {
      least = std::min(least, most_over_share(tokens, order, holders));
    } while (std::ranges::next_permutation(order).found);
    EXPECT_LT(load, 1.1 * least);
    ++enumerated;
    best += load < least + 1e-9 ? 1 : 0;
  }
  EXPECT_GT(best, 0.9 * enumerated);
}

TEST(DealingExperts, ReachesTheRanksThatItMeans) {
  const Planning planning(kFourL4s, small_mixture(11) +
                                        "parallel: {expert: 2, stages: [{ranks: [0, 1, 2, 3], "
                                        "tensor: 2, batch_shares: [2, 1]}]}");
  const Layout layout = planning.problem.draft(planning.given().choice).plan.layout;
  const std::vector<std::vector<double>> tokens(4, {9, 8, 7, 6, 5, 5, 4, 3, 3, 2, 2});
  const Dealing dealing = deal_experts(tokens, {}, planning.model, layout).value();
  EXPECT_NEAR(dealing.load_before, (9 + 8 + 7 + 6) / 18.0, 1e-9);
  EXPECT_NEAR(dealing.load_after, 1, 1e-9);
  for (int rank = 0; rank < 4; ++rank) {
    const Model share = split_model(planning.model, {rank % 2, 2}, {rank / 2, 2, {2, 1}, dealing.order});
    double sum = 0;
    for (int expert = 0; expert < 11; ++expert)
      sum += share.expert_places[expert] >= 0 ? tokens[0][expert] : 0;
    EXPECT_EQ(sum, rank < 2 ? 18 : 9) << rank;
  }
  EXPECT_FALSE(deal_experts({{1, 2}}, {}, planning.model, layout));
}

TEST(ExpertOrder, IsAPermutationForEachLayer) {
  const auto plan = [](std::string_view order) {
    return to_yaml(Planning(kFourL4s, fmt::format("{}model.config.num_hidden_layers: 2, "
                                                  "parallel.expert_order: {}",
                                                  small_mixture(3), order))
                       .job);
  };
  EXPECT_TRUE(mentions(plan("[[2, 0, 1], [0, 1, 2]]"), {"expert_order: [[2, 0, 1], [0, 1, 2]]"}));
  EXPECT_EQ(plan("[]").find("expert_order"), std::string::npos);
  EXPECT_TRUE(refused([&] { plan("[2, 0, 1]"); }, {"parallel.expert_order", "for each layer"}));
  EXPECT_TRUE(refused([&] { plan("[[2, 0, 1], [0, 1, 1]]"); }, {"expert_order[1]", "expert 1 twice"}));
  EXPECT_TRUE(refused([&] { plan("[[2, 0, 3], [0, 1, 2]]"); }, {"expert_order[0][2]", "0 to 2"}));
  EXPECT_TRUE(refused([&] { plan("[[2, 0, 1]]"); }, {"expert_order", "1 list", "2 layers"}));
  EXPECT_TRUE(refused([&] { plan("[[2, 0, 1], [0, 1]]"); }, {"expert_order[1]", "2 experts", "has 3"}));
}

TEST(RoutingRecord, AveragesRecentStepsAndReadsBack) {
  const TemporaryFolder folder;
  EXPECT_TRUE(engine::RoutingRecord::read(folder.path()).tokens.empty());
  engine::RoutingRecord record;
  record.add({.step = 1, .routing = {.layers = {{3, {10, 0}}}}});
  record.add({.step = 2, .skipped = true, .routing = {.layers = {{3, {99, 99}}}}});
  record.add({.step = 3, .routing = {.layers = {{3, {5, 5}}}}});
  record.write(folder.path());
  record = engine::RoutingRecord::read(folder.path());
  EXPECT_EQ(record.layers, std::vector<int64_t>{3});
  EXPECT_EQ(record.tokens, (std::vector<std::vector<double>>{{7.5, 2.5}}));
  for (int step = 4; step < 600; ++step)
    record.add({.step = step, .routing = {.layers = {{3, {step < 300 ? 10 : 0, 0}}}}});
  EXPECT_LT(record.tokens[0][0], 1);

  for (const char* text :
       {"{", R"({"format": 2, "step": 1, "steps": 1})",
        R"({"format": 1, "step": 1, "steps": 1, "layers": [{"layer": 0, "tokens": [-1]}]})"}) {
    folder.write("routing.json", text);
    EXPECT_TRUE(refused([&] { engine::RoutingRecord::read(folder.path()); }, {"routing.json"})) << text;
  }
}

}  // namespace
}  // namespace strata::planner
