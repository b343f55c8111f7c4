// The methods of Problem that turn a choice into a plan.

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "core/cpu/cpu_device.h"
#include "models/batch_layout.h"
#include "models/build_model.h"
#include "models/dry_run.h"
#include "parallel/round_robin/plan_rotation.h"
#include "parallel/scheduler.h"
#include "planner/keys/batch_sizes.h"
#include "planner/keys/make_layout.h"
#include "planner/memory/linear_footprint.h"
#include "planner/memory/step_size.h"
#include "planner/problem.h"
#include "planner/simulator/simulate.h"

namespace strata::planner {
namespace {

constexpr int64_t kTransferBytes = 16 * kMiB;                          // holds at least a row of any matrix
constexpr int64_t kLogitTokensOnCpu = 1024, kLogitTokensOnGpu = 8192;  // with more, the head gets no faster

// A tie period bounds a wave, and its tokens' gradients are kept until it ends.
constexpr int64_t kTiePeriodTokens = int64_t{1} << 17;
constexpr int64_t kLongestTiePeriod = 64;

constexpr int64_t kTileRowsOnGpu = 128;  // of its grouped products. A CPU's tiles are too small to matter

// The weights that the ranks of a round-robin plan share, which count on the first.
int64_t shared_bytes_of(const Plan& plan) {
  int64_t bytes = 0;
  for (int group = 0; group < plan.group_count(); ++group)
    bytes += plan.models.front().groups[group].elements * size_of(plan.dtype_of(group));
  return plan.layout.rotates() ? bytes : 0;
}

// Optimizer state leaves the device first, and the rest only if it must.
Offload fill_roughly(Plan plan, int rank, const Problem& problem, const Settings& settings,
                     offload::MemoryLimit limit) {
  // For what the other turns and programs take.
  limit.device_bytes -= limit.device_bytes / 50;
  limit.host_bytes -= limit.host_bytes / 50;
  for (const Offloading level : {Offloading::optimizer, Offloading::all}) {
    const offload::TierWishes tiers =
        problem.tiers_for({.order = settings.order, .offloading = std::min(level, settings.offloading)});
    plan.offload = offload::leanest_offload(plan, rank, tiers);
    const RankPlan leanest(plan, rank);
    const bool is_last = level >= settings.offloading;
    if (!is_last && !limit.holds(LinearFootprint::of_state(leanest))) continue;
    if (least_actions(plan, size_step(leanest)) > kMostCoarsening * kMostActionsAtOnce) throw TooLarge(0);
    const LinearFootprint footprint_of(leanest);
    if (is_last || offload::holds_experts_within(limit, plan, rank, std::cref(footprint_of)) ||
        limit.holds(footprint_of(leanest)))
      return fill_tiers(plan, rank, tiers, limit, std::cref(footprint_of));
  }
  return plan.offload;
}

std::vector<int> nodes_for_transport(const std::vector<Worker>& cards) {
  std::vector<int> nodes(cards.size());
  std::ranges::transform(cards, nodes.begin(), &Worker::node);
  if (std::ranges::min(nodes) == std::ranges::max(nodes)) std::iota(nodes.begin(), nodes.end(), 0);
  return nodes;
}

void take_mean_block(SizedModel& model, DType dtype) {
  const std::span blocks = std::span(model.cost.units).subspan(1, model.cost.units.size() - 2);
  for (int64_t UnitCost::*bytes : {&UnitCost::output_bytes, &UnitCost::kept_bytes, &UnitCost::cheap_bytes,
                                   &UnitCost::pending_bytes, &UnitCost::workspace_bytes}) {
    double sum = 0;
    for (const UnitCost& block : blocks) sum += static_cast<double>(block.*bytes);
    model.mean_block.*bytes = std::llround(sum / static_cast<double>(blocks.size()));
  }
  model.mean_block.pieces = std::ranges::max_element(blocks, {}, &UnitCost::pieces)->pieces;
  const auto first = std::ranges::find_if(blocks, &UnitCost::routes);
  model.leading_blocks = first == blocks.end() ? 0 : static_cast<int>(first - blocks.begin());
  for (int block = 0; block < std::ssize(blocks); ++block) {
    for (const int number : blocks[block].groups) {
      const GroupCost& group = model.cost.groups[number];
      double& sum = block < model.leading_blocks ? model.leading_elements
                    : group.spec.holds_experts() ? model.expert_elements
                                                 : model.block_elements;
      sum += group.size_in(dtype);
    }
  }
  model.leading_elements /= std::max(model.leading_blocks, 1);
  for (double* sum : {&model.block_elements, &model.expert_elements})
    *sum /= static_cast<double>(blocks.size() - model.leading_blocks);
}

}  // namespace

// A choice becomes job keys, and those a layout. So the job that `strata plan` writes runs the plan it timed.
CompiledPlan Problem::draft(const Choice& choice) const {
  const Settings& settings = choice.settings;
  const std::vector<Worker> cards = workers_of(choice);
  const Job keys = job_for(choice);
  Layout layout = make_layout(keys, model, static_cast<int>(cards.size()));
  check_micro_batch(keys, layout, settings.micro_batch);
  layout.wave =
      settings.wave == 0 ? waves(choice).front() : wave_sizes(keys, layout, settings.micro_batch).front();

  int64_t token_multiple = models::kTokenMultiple;
  for (const Stage& stage : layout.stages)
    token_multiple = std::lcm(token_multiple, models::kTokenMultiple * stage.tensor);
  const models::BatchShape shape = shape_for(settings.micro_batch, token_multiple, cards);
  Plan plan = {.purpose = purpose,
               .layout = layout,
               .dtype = dtype,
               .optimizer = optimizer,
               .micro_batches = static_cast<int>(micro_batch_count(keys, layout, settings.micro_batch)),
               .recompute = std::vector(model.units.size(), settings.recompute),
               .batch_bytes = models::BatchLayout(shape).bytes(),
               .takes_snapshots = purpose == Purpose::train,
               .overlaps = overlaps(),
               .tie_period = tie_period(settings.micro_batch)};
  for (const Stage& stage : layout.stages) plan.models.push_back(sized(Split::of(stage, layout), shape).cost);
  for (int stage = 0; stage < layout.stage_count() && !layout.rotates(); ++stage) {
    const std::vector<bool> runs = scheduler_of(layout).units_of(plan, stage);
    const auto [count, lighter] = choice.stages[stage].spared;
    for (int block = layers, left = count; block > 0 && left > 0; --block) {
      if (runs[block]) plan.recompute[block] = lighter;
      left -= runs[block] ? 1 : 0;
    }
  }
  for (const models::ParameterGroup& group : model.groups)
    plan.transfer_bytes =
        std::clamp(group.elements() * size_of(DType::f32), plan.transfer_bytes, kTransferBytes);
  if (purpose == Purpose::train && job.parallel.transport != Transport::fp32) {
    plan.transport = job.parallel.transport;
    plan.nodes = nodes_for_transport(cards);
  }
  plan.offload.gradient_dtype = job.offload.gradient_dtype;
  // Any share between 0 and 1 takes the same memory.
  // On a CPU the same cores do either, and the host needs no copy.
  plan.offload.host_update_share = job.offload.host_updates.value_or(on_cpus ? 1 : 0.5);
  scheduler_of(layout).complete(plan);
  return {.plan = std::move(plan), .shape = shape, .micro_batch = settings.micro_batch};
}

Scenario Problem::scenario(const Choice& choice) const {
  const auto common = std::make_shared<const CompiledPlan>(draft(choice));
  Scenario scenario = {common->plan, workers_of(choice), sequences, common->micro_batch};
  scenario.other_host_bytes = [this](const RankPlan& rank_plan) { return other_host_bytes(rank_plan); };
  scenario.work = [this, common](int stage, int replica, const MicroBatchSize& size) -> const ModelWork& {
    const Layout& layout = common->plan.layout;
    return work(Split::of(layout.stages[stage], layout, replica), common->shape, size);
  };
  scenario.settle = [this, common, cards = scenario.workers, all = limits(choice),
                     settings = choice.settings](Plan& own, int rank) {
    const RankPlan rank_plan(own, rank);
    own.scratch_bytes = scratch_bytes(cards[rank], *common, rank_plan.stage());
    own.budget_bytes = all.ranks[rank].allowed;
    if (tiers_for(settings) == offload::kResident) return;
    own.offload.host_update_share = host_update_share(cards[rank]);
    const int64_t other_bytes = other_host_bytes(rank_plan);
    std::vector<TierBytes> least(cards.size(), {0, other_bytes, 0});
    least.front()[kOnHost] += shared_bytes_of(own);
    offload::MemoryLimit limit = all.share_of(rank, least);
    limit.host_bytes -= other_bytes;
    own.offload = fill_roughly(own, rank, *this, settings, limit);
  };
  return scenario;
}

std::vector<int> Problem::waves(Choice choice) const {
  Settings& settings = choice.settings;
  settings.wave = 1;
  if (settings.order == Order::round_robin && !given.wave) {
    // The wave decides the order of sums, so it must not follow from the job's recomputation.
    settings.recompute = on_cpus ? Recompute::none : Recompute::full;
    return rotation_waves(draft(choice).plan,
                          static_cast<int>(good_tokens / (settings.micro_batch * sequence_length)));
  }
  const Layout layout = draft(choice).plan.layout;
  std::vector<int> sizes = wave_sizes(job, layout, settings.micro_batch);
  const int period = tie_period(settings.micro_batch);
  if (given.wave || whole_cost().tied_group < 0 || !delays_tied_gradient(layout) || sizes.front() <= period)
    return sizes;
  sizes.clear();
  for (int size = period; size > 0; size /= 2) sizes.push_back(size);
  return sizes;
}

int Problem::tie_period(int64_t micro_batch) const {
  const int64_t count = kTiePeriodTokens / (micro_batch * sequence_length);
  return static_cast<int>(std::bit_floor<uint64_t>(std::clamp<int64_t>(count, 1, kLongestTiePeriod)));
}

// The logits take at most a thirty-second of the smallest card.
models::BatchShape Problem::shape_for(int64_t micro_batch, int64_t token_multiple,
                                      std::span<const Worker> cards) const {
  int64_t most = purpose == Purpose::predict ? 1 : on_cpus ? kLogitTokensOnCpu : kLogitTokensOnGpu;
  for (const Worker& worker : cards) {
    const int64_t bytes = on_cpus ? worker.group->host_bytes : worker.card->memory_bytes;
    most = std::clamp<int64_t>(bytes / 32 / (model.vocabulary_size * size_of(dtype)), 1, most);
  }
  const int64_t tokens = round_up(micro_batch * sequence_length, token_multiple);
  return {tokens,          token_multiple,
          sequence_length, round_up(divide_up(tokens, divide_up(tokens, most)), models::kTokenMultiple),
          dtype,           fp8_products};
}

std::vector<Communicators> Problem::communicators(const Choice& choice) const {
  const std::vector<int> in_use = choice.workers_by_rank();
  std::vector<int> on_node(workers.size());
  for (const int worker : in_use) ++on_node[workers[worker].node];
  std::vector<Communicators> of_worker(workers.size()), all;
  for (const Choice::Stage& stage : choice.stages) {
    for (const int worker : stage.workers) {
      of_worker[worker] = communicators_of(
          choice.settings, {static_cast<int>(in_use.size()), on_node[workers[worker].node],
                            static_cast<int>(choice.stages.size()), static_cast<int>(stage.workers.size()),
                            stage.tensor, job.parallel.transport});
    }
  }
  all.reserve(in_use.size());
  for (const int worker : in_use) all.push_back(of_worker[worker]);
  return all;
}

MemoryLimits Problem::limits(const Choice& choice) const {
  MemoryLimits all;
  if (!is_started && job.offload.nvme_paths.empty()) all.run_folder_bytes = run_folder_bytes;
  const std::vector<Worker> cards = workers_of(choice);
  const std::vector<Communicators> needed = communicators(choice);
  for (size_t rank = 0; rank < cards.size(); ++rank)
    all.ranks.push_back(RankLimits::of_size(cards[rank], needed[rank]));
  return all;
}

int64_t Problem::held_bytes(const RankPlan& rank_plan) const {
  const bool holds = purpose == Purpose::train && job.checkpoint.memory_every.is_on();
  return holds ? kHeldCheckpoints * rank_plan.saved_bytes() : 0;
}

// The host and the device each update as much as they can in the same time.
double Problem::host_update_share(const Worker& worker) const {
  if (job.offload.host_updates || worker.card->is_cpu()) return job.offload.host_updates.value_or(1);
  if (worker.card->pcie_rate == 0) return 0.5;
  const double state_bytes = optimizer.saved_bytes(dtype);
  const double host =
      worker.group->host_rate / static_cast<double>(worker.group->cards.size()) / (6 + 2 * state_bytes);
  return host / (host + worker.card->pcie_rate / (4 + state_bytes));
}

// That of a GPU is cuBLAS's workspace on each stream, a quantized weight written out, and what the model
// estimates.
int64_t Problem::scratch_bytes(const Worker& worker, const CompiledPlan& draft, const Stage& stage) const {
  const std::lock_guard lock(mutex_);
  const models::BatchShape& shape = draft.shape;
  const bool trains = purpose == Purpose::train;
  const Split split = Split::of(stage, draft.plan.layout);
  const Model& share = share_of(split);
  if (!worker.card->is_cpu())
    return (share.share.overlaps ? 96 : 64) * kMiB +
           (share.share.overlaps && split.expert > 1 ? 2 : 1) * share.largest_quantized() * size_of(dtype) +
           (trains ? shape.tokens * share.scratch_bytes_per_token : 0);
  const int threads = worker.card->threads;
  const auto [entry, is_new] = scratch_.try_emplace({key_of(split, shape), threads});
  if (is_new) entry->second = models::most_scratch_bytes(share, shape, trains, cpu_with(threads));
  return entry->second;
}

const SizedModel& Problem::sized(const Split& split, int64_t micro_batch) const {
  const std::lock_guard lock(mutex_);
  const SizedModel*& found = usual_[{split, micro_batch}];
  if (found == nullptr)
    found = &sized(split, shape_for(micro_batch, models::kTokenMultiple * split.tensor, workers));
  return *found;
}

const SizedModel& Problem::sized(const Split& split, const models::BatchShape& shape) const {
  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] = sized_.try_emplace(key_of(split, shape));
  if (!is_new) return entry->second;
  entry->second.cost = share_of(split).cost(shape);
  take_mean_block(entry->second, dtype);
  return entry->second;
}

const ModelWork& Problem::work(const Split& split, int64_t micro_batch) const {
  return work(split, shape_for(micro_batch, models::kTokenMultiple * split.tensor, workers),
              split.expert > 1 ? MicroBatchSize{micro_batch, micro_batch, split.expert * micro_batch}
                               : MicroBatchSize{micro_batch});
}

const ModelWork& Problem::work(const Split& split, const models::BatchShape& shape,
                               const MicroBatchSize& size) const {
  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] = work_.try_emplace({key_of(split, shape), size});
  if (!is_new) return entry->second;
  models::ExpertSetting experts = {.exchanged_sequences = size.most,
                                   .tile_rows = on_cpus ? 0 : kTileRowsOnGpu};
  if (size.most > 0)
    experts.filled = static_cast<double>(size.exchanged) / static_cast<double>(split.expert * size.most);
  // A micro-batch that is all padding counts as a sequence.
  return entry->second = ModelWork(
             models::dry_run(share_of(split), shape, std::max<int64_t>(size.own, 1), true, {}, {}, experts));
}

const Model& Problem::share_of(const Split& split) const {
  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] = shares_.try_emplace(split);
  if (!is_new) return entry->second;
  const bool has_side = (split.tensor > 1 || split.expert > 1) && overlaps();
  entry->second = models::split_model(model, {0, split.tensor, split.sequence, has_side},
                                      {split.expert_index, split.expert, split.expert_ratios});
  return entry->second;
}

Device& Problem::cpu_with(int threads) const {
  std::unique_ptr<Device>& device = cpus_[threads];
  if (!device) device = open_cpu_device({.threads = threads});
  return *device;
}

}  // namespace strata::planner
