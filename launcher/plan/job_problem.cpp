#include "launcher/plan/job_problem.h"

#include <algorithm>

#include "checkpoint/levels.h"
#include "core/error.h"
#include "core/text.h"
#include "engine/export_model.h"
#include "engine/setup/batch_sizes.h"
#include "engine/setup/defaults.h"
#include "engine/setup/kernel_scratch.h"
#include "engine/setup/make_layout.h"
#include "engine/setup/plan_search.h"
#include "launcher/plan/tier_choice.h"
#include "models/build_model.h"
#include "models/unit_work.h"
#include "parallel/footprint.h"

namespace strata::planner {
namespace {

// Outside the arenas: what a process takes, and what the engine keeps free in case it is more.
constexpr int64_t kProcessBytes = 32 * kMiB, kDoubtBytes = 72 * kMiB;
constexpr int64_t kGpuContextBytes = 512 * kMiB, kGpuLibraryBytes = 1024 * kMiB, kNcclBytes = 2048 * kMiB;

constexpr Auto<Tier> Job::Offload::*kTierKeys[] = {&Job::Offload::parameters, &Job::Offload::gradients,
                                                   &Job::Offload::optimizer, &Job::Offload::activations};

bool is_off_device(const Auto<Tier>& tier) {
  return tier && tier != Tier::device;
}

double trained_part_of(const ModelCost& model) {
  double trained = 0, all = 0;
  for (const GroupCost& group : model.groups) {
    all += static_cast<double>(group.elements);
    if (!group.frozen) trained += static_cast<double>(group.elements);
  }
  return trained / all;
}

// The weights that the ranks of a round-robin plan share, which count on the first.
int64_t shared_bytes_of(const Plan& plan) {
  int64_t bytes = 0;
  for (const GroupCost& group : plan.models.front().groups) bytes += group.elements * size_of(plan.dtype);
  return plan.layout.rotates() ? bytes : 0;
}

// A new checkpoint is whole before the oldest goes, and a stop saves one even with checkpoint.every off. The
// export counts in fp32 unless the job says otherwise, since its dtype can follow from weights not yet seen.
int64_t run_folder_bytes_of(const Job& job, const Model& model, const ModelCost& cost) {
  const DType master = job.optimizer.state == DType::f32 ? DType::f32 : job.train.precision.value();
  int64_t checkpoint = 0;
  for (const GroupCost& group : cost.groups)
    checkpoint += group.frozen ? 0 : group.elements * (size_of(master) + 2 * size_of(job.optimizer.state));
  const int64_t count = job.checkpoint.every.is_on() ? job.checkpoint.keep + 1 : 1;
  return count * checkpoint +
         (job.export_.at_end ? export_bytes(job, model, job.export_.dtype.value_or(DType::f32)) : 0);
}

int64_t device_bytes_of(const Slot& slot) {
  return slot.card->is_cpu() ? slot.group->host_bytes : slot.card->memory_bytes;
}

template <typename Number>
bool are_even(const std::vector<Number>& shares) {
  return std::ranges::adjacent_find(shares, std::not_equal_to()) == shares.end();
}

std::vector<double> ratios_of(const std::vector<int64_t>& shares) {
  return are_even(shares) ? std::vector<double>() : std::vector<double>(shares.begin(), shares.end());
}

int64_t fewest_ranks(const Job::Parallel& keys) {
  int64_t ranks =
      keys.stages.empty() ? keys.data.value_or(1) * keys.tensor.value_or(1) * keys.pipeline.value_or(1) : 0;
  for (const Job::Stage& stage : keys.stages) ranks += std::ssize(stage.ranks);
  return ranks;
}

std::optional<int> narrowed(Auto<int64_t> value) {
  return value ? std::optional(static_cast<int>(*value)) : std::nullopt;
}

// Whether data, tensor and pipeline say as much as the stages do.
bool has_shorthand(const std::vector<Job::Stage>& stages, const std::vector<int>& balanced) {
  int64_t next = 0;
  for (size_t number = 0; number < stages.size(); ++number) {
    const Job::Stage& stage = stages[number];
    if (stage.tensor != stages.front().tensor || stage.ranks.size() != stages.front().ranks.size() ||
        stage.layers != balanced[number] || !stage.batch_shares.empty() || !stage.state_shares.empty() ||
        std::ranges::any_of(stage.ranks, [&](int64_t rank) { return rank != next++; }))
      return false;
  }
  return true;
}

}  // namespace

int64_t reserved_gpu_bytes(int ranks) {
  return kGpuContextBytes + kGpuLibraryBytes + (ranks > 1 ? kNcclBytes : 0);
}

JobProblem::JobProblem(Job job, const Model& model, const Cluster& cluster)
    : job_(std::move(job)), model_(model), slots_(cluster.slots()) {
  const bool is_cpu = slots_.front().card->is_cpu();
  if (job_.device && (job_.device == DeviceChoice::cpu) != is_cpu) {
    throw InputError("{} is {}, but the cluster has {}. Use auto, or another cluster.", job_.locate("device"),
                     is_cpu ? "a GPU" : "cpu", is_cpu ? "CPU ranks" : "GPUs");
  }
  if (is_cpu) job_.device = DeviceChoice::cpu;
  const bool all_have_bf16 =
      std::ranges::all_of(slots_, [](const Slot& slot) { return slot.card->bf16.products > 0; });
  job_.train.precision = job_.train.precision.value_or(all_have_bf16 ? DType::bf16 : DType::f32);

  job_.train.global_batch =
      job_.train.global_batch.value_or(std::max(kUsualBatch, job_.train.micro_batch.value_or(1)));
  const int64_t length = job_.data.sequence_length.value();
  problem_ = {.given = read_given(),
              .sequences = job_.train.global_batch.value(),
              .sequence_length = length,
              .most_micro_batch = std::max<int64_t>(1, (is_cpu ? 2048 : 16384) / length),
              .layers = static_cast<int>(model.layers),
              .kv_heads = static_cast<int>(model.attention_shapes.front().kv_heads),
              .dtype = *job_.train.precision,
              .optimizer_bytes = job_.optimizer.state == DType::bf16  ? 4
                                 : job_.train.precision == DType::f32 ? 8
                                                                      : 12};
  for (const auto key : kTierKeys) {
    problem_.may_offload = problem_.may_offload || job_.offload.*key != Tier::device;
    problem_.must_offload = problem_.must_offload || is_off_device(job_.offload.*key);
  }
  problem_.model = [this, length, is_cpu](int tensor, bool sequence,
                                          int64_t micro_batch) -> const SizedModel& {
    const int64_t multiple = kTokenMultiple * tensor, tokens = round_up(micro_batch * length, multiple);
    const int64_t logit_tokens = std::min<int64_t>(tokens, is_cpu ? 1024 : 4096);
    return sized(tensor, sequence, {tokens, multiple, length, logit_tokens, problem_.dtype}, micro_batch);
  };
  if (is_settled() && job_.parallel.zero && job_.parallel.schedule) follow_engine();
  problem_.trained_part = trained_part_of(problem_.model(1, true, 1).cost);
  problem_.may_rotate = job_.offload.parameters.value_or(Tier::host) == Tier::host;
  problem_.run_folder_bytes = run_folder_bytes_of(job_, model, problem_.model(1, true, 1).cost);
  problem_.offloads_to_run_folder = job_.offload.nvme_paths.empty();
  problem_.scenario = [this](const Choice& choice) { return scenario_of(choice); };
  problem_.budget = [this](const Slot& slot, int ranks) { return budget_of(slot, ranks); };
}

// The engine checks the keys, on the fewest ranks that they allow.
Given JobProblem::read_given() const {
  const Job::Parallel& keys = job_.parallel;
  const int64_t ranks = fewest_ranks(keys);
  if (ranks > std::ssize(slots_)) {
    const char* key = !keys.stages.empty() ? "parallel.stages"
                      : keys.data          ? "parallel.data"
                      : keys.pipeline      ? "parallel.pipeline"
                                           : "parallel.tensor";
    throw InputError("{} makes the job need {} ranks, but the cluster has {}. Use auto, or a larger cluster.",
                     job_.locate(key), ranks, count_of(std::ssize(slots_), "card"));
  }
  const Layout layout = make_layout(job_, model_, static_cast<int>(ranks));

  Given given = {.data = narrowed(keys.data),
                 .tensor = narrowed(keys.tensor),
                 .pipeline = narrowed(keys.pipeline),
                 .zero = narrowed(keys.zero),
                 .shard_group = narrowed(keys.shard_group),
                 .virtual_stages = narrowed(keys.virtual_stages),
                 .wave = narrowed(keys.wave),
                 .sequence = keys.sequence,
                 .order = keys.schedule,
                 .micro_batch = job_.train.micro_batch,
                 .recompute = job_.offload.recompute};
  if (given.micro_batch) check_micro_batch(job_, layout, *given.micro_batch);
  for (size_t number = 0; number < keys.stages.size(); ++number) {
    const Stage& stage = layout.stages[number];
    given.stages.push_back({narrowed(keys.stages[number].layers).value_or(-1), stage.ranks, stage.tensor,
                            stage.batch_shares, stage.state_shares});
    if (!keys.stages[number].state_shares.empty() && !given.zero) given.zero = 3;
  }
  return given;
}

// `strata train` does not plan such a job, so its minor keys get the engine's values and not the best ones.
void JobProblem::follow_engine() {
  Given& given = problem_.given;
  if (!given.has_layout() || given.order == Order::round_robin) return;
  const Layout layout = make_layout(job_, model_, static_cast<int>(fewest_ranks(job_.parallel)));
  given.virtual_stages = layout.segment_count() / layout.stage_count();
  given.sequence = given.sequence.value_or(true);
  given.shard_group = given.shard_group.value_or(0);
}

bool JobProblem::is_settled() const {
  const Given& given = problem_.given;
  const bool takes_all = fewest_ranks(job_.parallel) == std::ssize(slots_);
  return (!given.has_rivals() || takes_all) && job_.train.micro_batch && job_.offload.recompute &&
         std::ranges::all_of(kTierKeys, [&](auto key) { return (job_.offload.*key).has_value(); });
}

Job JobProblem::job_for(const Choice& choice) const {
  Job job = job_;
  Job::Parallel& keys = job.parallel;
  const Settings& settings = choice.settings;
  const std::vector<int> slots = choice.slots_by_rank();
  const bool is_listed = !keys.stages.empty();
  keys.stages.resize(choice.stages.size());
  for (size_t number = 0; number < choice.stages.size(); ++number) {
    const Choice::Stage& chosen = choice.stages[number];
    Job::Stage& stage = keys.stages[number];
    if (!is_listed) {
      stage = {.tensor = chosen.tensor,
               .batch_shares = ratios_of(chosen.batch_shares),
               .state_shares = ratios_of(chosen.state_shares)};
      for (const int slot : chosen.slots)
        stage.ranks.push_back(std::ranges::lower_bound(slots, slot) - slots.begin());
    }
    stage.layers = chosen.layers;
  }
  const auto count = static_cast<int>(choice.stages.size());
  const bool rotates = settings.order == Order::round_robin;
  if (rotates || (!is_listed && count * settings.virtual_stages <= problem_.layers + 2 &&
                  has_shorthand(keys.stages, balance_stages(problem_.model(1, true, 1).cost.units, count,
                                                            settings.virtual_stages)))) {
    keys.tensor = keys.stages.front().tensor;
    keys.data = std::ssize(keys.stages.front().ranks) / *keys.tensor;
    keys.pipeline = count;
    keys.stages.clear();
  }
  keys.zero = settings.zero;
  keys.shard_group = settings.shard_group;
  keys.sequence = settings.sequence;
  keys.schedule = settings.order;
  keys.virtual_stages = settings.virtual_stages;
  if (settings.wave > 0) keys.wave = settings.wave;
  if (rotates) job.offload.parameters = Tier::host;
  job.train.micro_batch = settings.micro_batch;
  job.offload.recompute = settings.recompute;
  for (const auto key : kTierKeys) {
    if (!settings.offloads) job.offload.*key = Tier::device;
  }
  return job;
}

// The engine's ranks agree on a draft that suits the smallest device, so one rank with that device makes the
// same.
Scenario JobProblem::scenario_of(const Choice& choice) {
  const Job job = job_for(choice);
  const Settings& settings = choice.settings;
  Scenario scenario = {
      .sequences = job.train.global_batch.value(),
      .micro_batch = settings.micro_batch,
      .process_bytes = kProcessBytes,
      .held_checkpoints = job.checkpoint.memory_every.is_on() ? checkpoint::kGenerations : 0};
  for (const int slot : choice.slots_by_rank()) scenario.slots.push_back(slots_[slot]);
  const auto ranks = static_cast<int>(scenario.slots.size());

  const Layout layout = make_layout(job, model_, ranks);
  check_micro_batch(job, layout, settings.micro_batch);
  const StoreOptions store;
  const PlanInputs inputs = {job,    Purpose::train,
                             layout, model_,
                             model_, device_of(std::ranges::min(scenario.slots, {}, device_bytes_of)),
                             store};
  Reporter silent;
  Ranks alone(nullptr, silent);
  const PlanSearch drafts(inputs, layout, alone);
  const TierWishes tiers = {job.offload.parameters, job.offload.gradients, job.offload.optimizer,
                            job.offload.activations};
  CompiledPlan draft = drafts.draft({settings.micro_batch, drafts.waves(settings.micro_batch).front(),
                                     layout.order, settings.recompute, tiers});
  scenario.plan = std::move(draft.plan);

  const bool sequence = layout.splits_sequence;
  std::vector<int> degrees, degree_of_rank(ranks);
  for (const Stage& stage : layout.stages) {
    degrees.push_back(stage.tensor);
    for (const int rank : stage.ranks) degree_of_rank[rank] = stage.tensor;
  }
  scenario.work = [this, degrees, sequence, shape = draft.shape](
                      int stage, int64_t sequences) -> const std::vector<UnitWork>& {
    return sized(degrees[stage], sequence, shape, sequences).work;
  };
  scenario.settle = [=, this, slots = scenario.slots, shape = draft.shape, offloads = settings.offloads,
                     held = scenario.held_checkpoints](Plan& own, int rank) {
    const Slot& slot = slots[rank];
    own.scratch_bytes = scratch_bytes(slot, degree_of_rank[rank], sequence, shape);
    own.budget_bytes = budget_of(slot, ranks);
    if (!offloads) return;
    const auto [device_bytes, host_bytes, nvme_bytes] = own.budget_bytes;
    own.offload.host_update_share = host_update_share(job_, slot);
    const int64_t shared = shared_bytes_of(own);
    const int64_t on_host = (host_bytes - shared) / std::ranges::count(slots, slot.node, &Slot::node) +
                            (rank == 0 ? shared : 0) - kProcessBytes - held * Seat(own, rank).saved_bytes();
    own.offload = choose_tiers(own, rank, tiers, {device_bytes, on_host, slot.card->is_cpu()});
  };
  return scenario;
}

TierBytes JobProblem::budget_of(const Slot& slot, int ranks) const {
  const Card& card = *slot.card;

  const int64_t device = !card.is_cpu()          ? card.memory_bytes - reserved_gpu_bytes(ranks)
                         : card.memory_bytes > 0 ? card.memory_bytes
                                                 : INT64_MAX;
  const int64_t host = std::min(slot.group->host_bytes, job_.memory.host.value_or(INT64_MAX)) -
                       kDoubtBytes * std::min<int64_t>(ranks, std::ssize(slot.group->cards));
  const Disk& disk = slot.group->nvme;
  return {std::clamp<int64_t>(device, 0, job_.memory.device.value_or(INT64_MAX)), std::max<int64_t>(host, 0),
          disk.read_rate > 0 && disk.bytes == 0 ? INT64_MAX : disk.bytes};
}

Device& JobProblem::device_of(const Slot& slot) {
  const std::lock_guard lock(mutex_);
  return devices_.try_emplace(slot.pool, slot).first->second;
}

int64_t JobProblem::scratch_bytes(const Slot& slot, int tensor, bool sequence, const BatchShape& shape) {
  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] = scratch_.try_emplace(
      {tensor, sequence, shape.tokens, shape.token_multiple, shape.logit_tokens, slot.pool});
  if (is_new) entry->second = kernel_scratch_bytes(device_of(slot), share_of(tensor, sequence), shape, true);
  return entry->second;
}

const Model& JobProblem::share_of(int tensor, bool sequence) {
  const auto [entry, is_new] = shares_.try_emplace({tensor, sequence});
  if (is_new) entry->second = split_model(model_, {0, tensor, sequence});
  return entry->second;
}

const SizedModel& JobProblem::sized(int tensor, bool sequence, const BatchShape& shape, int64_t sequences) {
  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] = sized_.try_emplace(
      {tensor, sequence, shape.tokens, shape.token_multiple, shape.logit_tokens, sequences});
  if (is_new) {
    const Model& share = share_of(tensor, sequence);
    entry->second = {share.cost(shape), work_of(share, shape, sequences, device_of(slots_.front()))};
  }
  return entry->second;
}

double JobProblem::flops_per_step() const {
  return problem_.model(1, true, 1).cost.training_flops_per_token() *
         static_cast<double>(problem_.sequences * problem_.sequence_length);
}

}  // namespace strata::planner
