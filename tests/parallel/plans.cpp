#include "tests/parallel/plans.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <sstream>

#include "core/tensor.h"
#include "parallel/passes/passes.h"
#include "parallel/verifier/verify.h"

namespace strata {
namespace {

struct ModelSizes {
  int blocks = 0;
  bool tied = false;
  int64_t vocabulary_size = 0, width = 0;
  int64_t hidden_bytes = 0;
  std::function<int64_t()> size;
};

// A block has a group of norms only `with_norms`.
ModelCost make_model(const ModelSizes& sizes, int tensor, bool splits_sequence, bool with_norms) {
  ModelCost model = {.constant_bytes = sizes.size(),
                     .logit_bytes = 4 * sizes.size(),
                     .tied_group = sizes.tied ? 0 : -1,
                     .vocabulary_size = sizes.vocabulary_size,
                     .width = sizes.width};
  const auto add_group = [&](int64_t elements, const GroupSpec& spec = kMatrices) {
    model.groups.push_back({elements, spec});
    return static_cast<int>(model.groups.size()) - 1;
  };
  const int64_t table = divide_up(sizes.vocabulary_size, tensor) * sizes.width;
  const int64_t output_bytes = sizes.hidden_bytes / (splits_sequence ? tensor : 1);
  model.units.push_back({.groups = {add_group(table)}, .output_bytes = output_bytes});
  for (int block = 0; block < sizes.blocks; ++block) {
    model.units.push_back({.groups = {add_group(sizes.size())},
                           .output_bytes = output_bytes,
                           .kept_bytes = sizes.size(),
                           .cheap_bytes = sizes.size(),
                           .pending_bytes = sizes.size(),
                           .workspace_bytes = sizes.size(),
                           .flops_per_token = 1000});
    if (with_norms) model.units.back().groups.push_back(add_group(sizes.size(), kNorms));
  }
  model.units.push_back({.groups = {sizes.tied ? 0 : add_group(table), add_group(sizes.size(), kNorms)},
                         .workspace_bytes = sizes.size(),
                         .fuses_backward = true});
  const std::vector<Work> sum(tensor > 1 ? 1 : 0, {.kind = Work::Kind::all_reduce, .bytes = 1});
  for (UnitCost& unit : model.units) unit.collectives = {sum, sum, sum, sum, sum};
  return model;
}

void complete(Plan& plan, int virtual_stages, Recompute recompute, const std::function<int64_t()>& size) {
  plan.optimizer = made_up_optimizer(2, DType::f32);
  const std::vector<UnitCost>& units = plan.models.front().units;
  plan.layout.segments =
      cut_segments(units, balance_stages(units, plan.layout.stage_count(), virtual_stages), virtual_stages);
  plan.recompute.assign(units.size(), recompute);
  plan.batch_bytes = size();
  plan.transfer_bytes = size();
  plan.scratch_bytes = size();
  plan.budget_bytes = {INT64_MAX, INT64_MAX, INT64_MAX};
}

// From `least` to `most`.
int pick(int least, int most) {
  return *rc::gen::resize(100, rc::gen::inRange(least, most + 1));
}

// Some are 0, but never all.
std::vector<int64_t> random_shares(int count, bool even) {
  std::vector<int64_t> shares(count, 1);
  if (even) return shares;
  std::generate(shares.begin(), shares.end(), [] { return pick(0, 4); });
  ++shares[pick(0, count - 1)];
  return shares;
}

Stage random_stage(int most_ranks, bool even, bool shards) {
  const int tensor = pick(1, std::min(most_ranks, 4));
  const int replicas = pick(divide_up(most_ranks / tensor, 2), most_ranks / tensor);
  Stage stage = {.ranks = std::vector<int>(replicas * tensor),
                 .tensor = tensor,
                 .batch_shares = random_shares(replicas, even)};
  stage.shard_group = shards ? std::gcd(replicas, pick(0, 4)) : 1;
  stage.state_shares.resize(stage.ranks.size());
  for (int index = 0; index < tensor; ++index) {
    const std::vector<int64_t> shares = random_shares(stage.shard_group, even);
    for (int replica = 0; replica < replicas; ++replica)
      stage.state_shares[replica * tensor + index] = shares[replica % stage.shard_group];
  }
  return stage;
}

Layout random_layout(int most_ranks) {
  const int stages = pick(1, std::min(most_ranks, 5)), zero = pick(0, 3);
  const bool even = pick(0, 1) == 0;
  Layout layout = {.stages = {},
                   .order = static_cast<Order>(pick(0, 3)),
                   .splits_sequence = pick(0, 1) == 0,
                   .is_listed = true,
                   .shards_gradients = zero >= 2,
                   .shards_weights = zero >= 3};
  if (layout.order == Order::layer_major) layout.wave = pick(1, 4);
  for (int stage = 0; stage < stages; ++stage)
    layout.stages.push_back(even && stage > 0 ? layout.stages.front()
                                              : random_stage(most_ranks / stages, even, zero > 0));

  std::vector<int> ranks(layout.rank_count());
  std::iota(ranks.begin(), ranks.end(), 0);
  if (!even) std::shuffle(ranks.begin(), ranks.end(), std::mt19937(pick(0, 1000)));
  auto next = ranks.begin();
  for (Stage& stage : layout.stages)
    std::generate(stage.ranks.begin(), stage.ranks.end(), [&] { return *next++; });
  return layout;
}

Offload random_offload(const Plan& plan) {
  const auto tier = [] { return static_cast<Tier>(pick(0, 2)); };
  Offload offload = {.host_update_share = pick(0, 2) / 2.0,
                     .gradient_dtype = pick(0, 3) == 0 ? DType::bf16 : DType::f32,
                     .chunk_elements = 1024 * int64_t{pick(4, 12)}};
  for (int group = 0; group < plan.group_count(); ++group) offload.groups.push_back({tier(), tier(), tier()});
  for (int unit = 0; unit < plan.unit_count(); ++unit) offload.activations.push_back(tier());
  for (int& slots : offload.slots) slots = pick(0, 7);
  return offload;
}

// Freezes the first units and some other groups, and gives some blocks frozen matrices beside their own, as
// LoRA does.
void freeze_some(Plan& plan) {
  const int first_trained = pick(0, plan.unit_count() - 1);
  const auto freeze = [&](int group, bool frozen) {
    for (ModelCost& model : plan.models) model.groups[group].spec.frozen = frozen;
  };
  for (int unit = 0; unit < plan.unit_count(); ++unit) {
    for (const int group : plan.models.front().units[unit].groups)
      freeze(group, unit < first_trained || pick(0, 2) == 0);
    if (unit == 0 || unit == plan.unit_count() - 1 || pick(0, 1) == 0) continue;
    const int64_t elements = 4 * int64_t{pick(1, 5000)};
    const Format format = {pick(0, 1) == 0 ? DType::bf16 : DType::f32, int64_t{1} << pick(0, 8)};
    for (ModelCost& model : plan.models) {
      model.units[unit].groups.push_back(static_cast<int>(model.groups.size()));
      model.groups.push_back(
          {elements, {kMatrices.sharded_over, kMatrices.summed_over, false, true, format}});
    }
  }
  freeze(plan.models.front().units[first_trained].groups.at(first_trained == 0 ? 0 : 1), false);
}

Plan random_plan(int most_ranks) {
  Plan plan = {.purpose = pick(0, 9) == 0 ? Purpose::evaluate : Purpose::train,
               .layout = random_layout(most_ranks),
               .dtype = pick(0, 1) == 0 ? DType::f32 : DType::bf16};
  plan.takes_snapshots = plan.purpose == Purpose::train && pick(0, 1) == 0;
  const Layout& layout = plan.layout;
  const int virtual_stages =
      layout.order == Order::interleaved || layout.order == Order::layer_major ? pick(1, 3) : 1;
  int fewest_replicas = most_ranks;
  for (const Stage& stage : layout.stages) fewest_replicas = std::min(fewest_replicas, stage.replicas());
  plan.micro_batches = pick(1, 7 * fewest_replicas);

  const auto size = [] { return 4 * pick(1, 5000); };
  const ModelSizes sizes = {.blocks = std::max(1, layout.stage_count() * virtual_stages + pick(-2, 2)),
                            .tied = pick(0, 1) == 0,
                            .vocabulary_size = pick(1, 300),
                            .width = pick(1, 9),
                            .hidden_bytes = 4 * 12 * pick(1, 400),
                            .size = size};
  const double head_flops = pick(0, 5000);
  for (const Stage& stage : layout.stages) {
    plan.models.push_back(make_model(sizes, stage.tensor, layout.splits_sequence, true));
    plan.models.back().units.back().flops_per_token = head_flops;
  }
  if (pick(0, 2) == 0) freeze_some(plan);
  complete(plan, virtual_stages, Recompute::none, size);
  for (Recompute& recompute : plan.recompute) recompute = static_cast<Recompute>(pick(0, 2));
  const DType state_dtypes[] = {DType::bf16, DType::dynamic8, DType::f32, DType::f32};
  plan.optimizer = made_up_optimizer(pick(0, 3), state_dtypes[pick(0, 3)]);
  plan.tie_period = pick(1, 4);
  if (pick(0, 3) == 0) plan.offload = random_offload(plan);
  plan.overlaps = pick(0, 2) > 0;
  if (pick(0, 3) == 0) {
    plan.transport = Transport::int8;
    for (int rank = 0, each = pick(1, 4); rank < layout.rank_count(); ++rank)
      plan.nodes.push_back(rank / each);
  }
  return plan;
}

}  // namespace

Plan even_plan(const Shape& shape) {
  Plan plan = {.layout = {.stages = {},
                          .order = shape.order,
                          .wave = shape.wave,
                          .splits_sequence = true,
                          .shards_gradients = shape.zero >= 2,
                          .shards_weights = shape.zero >= 3},
               .dtype = DType::bf16,
               .micro_batches = shape.micro_batches};
  const int width = shape.data * shape.tensor;
  const ModelSizes sizes = {shape.blocks, true, 1024, 1024, kMiB, [] { return kMiB; }};
  for (int number = 0; number < shape.pipeline; ++number) {
    Stage& stage = plan.layout.stages.emplace_back(Stage{.ranks = std::vector<int>(width),
                                                         .tensor = shape.tensor,
                                                         .batch_shares = std::vector<int64_t>(shape.data, 1),
                                                         .shard_group = shape.zero > 0 ? shape.data : 1,
                                                         .state_shares = std::vector<int64_t>(width, 1)});
    std::iota(stage.ranks.begin(), stage.ranks.end(), number * width);
    plan.models.push_back(make_model(sizes, shape.tensor, true, false));
  }
  complete(plan, shape.virtual_stages, shape.recompute, sizes.size);
  return plan;
}

Plan offloaded(Plan plan, Offload::Homes homes, Tier activations) {
  plan.offload = {.groups = std::vector(plan.group_count(), homes),
                  .activations = std::vector(plan.unit_count(), activations),
                  .chunk_elements = kMiB / 4,
                  .slots = {8, 6, 4, 0}};
  return plan;
}

void expect_for_random_plans(int count, int most_ranks, const std::function<void(const Plan&)>& property) {
#ifdef __SANITIZE_ADDRESS__
  count = (count + 9) / 10;  // each takes five times as long, and the plain build tries them all
#endif
  const auto result = rc::detail::checkTestable(
      [&] { property(random_plan(most_ranks)); }, rc::detail::TestMetadata{},
      rc::detail::TestParams{
          .seed = static_cast<uint64_t>(most_ranks), .maxSuccess = count, .disableShrinking = true});
  std::ostringstream message;
  rc::detail::printResultMessage(result, message);
  EXPECT_TRUE(result.is<rc::detail::SuccessResult>())
      << message.str().substr(message.str().size() - std::min<size_t>(message.str().size(), 400));
}

AllPrograms compile_all(const Plan& plan) {
  AllPrograms programs(plan.layout.rank_count());
  for (int rank = 0; rank < std::ssize(programs); ++rank) programs[rank] = compile({plan, rank});
  return programs;
}

void verify_all(const AllPrograms& programs, const Plan& plan) {
  std::vector<CommTrace> traces;
  for (int rank = 0; rank < std::ssize(programs); ++rank) {
    const RankPlan rank_plan(plan, rank);
    verify(programs[rank], rank_plan);
    traces.push_back(comm_trace_of(programs[rank], rank_plan));
  }
  std::string summary = summarize_communication(traces.front(), {plan, 0});
  for (int rank = 1; rank < std::ssize(programs); ++rank)
    summary = join_summaries(summary, summarize_communication(traces[rank], {plan, rank}));
  const bool is_proved = proves_communication(summary);
  const auto is_like_first = [&](const Stage& stage) {
    return stage.tensor == plan.layout.stages.front().tensor &&
           stage.batch_shares == plan.layout.stages.front().batch_shares &&
           std::ranges::count(stage.batch_shares, stage.batch_shares.front()) == stage.replicas() &&
           plan.micro_batches % stage.replicas() == 0;
  };
  try {
    verify_communication(traces, plan);
  } catch (const Error& error) {
    EXPECT_FALSE(is_proved) << error.what();
    throw;
  }
  EXPECT_TRUE(is_proved || !std::ranges::all_of(plan.layout.stages, is_like_first));
}

void derive_waits_again(std::vector<Program>& programs) {
  for (Program& program : programs) {
    for (Action& action : program.actions) action.waits.clear();
  }
  programs = add_waits(programs);
}

}  // namespace strata
