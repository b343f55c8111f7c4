#include "planner/problem.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "planner/keys/make_layout.h"

namespace strata::planner {
namespace {

constexpr int64_t kGoodTokensOnCpu = 2048, kGoodTokensOnGpu = 16384;
constexpr double kLeastStepFlops = 2e10;

constexpr Auto<Tier> Job::Offload::*kTierKeys[] = {&Job::Offload::parameters, &Job::Offload::gradients,
                                                   &Job::Offload::optimizer, &Job::Offload::activations};

std::vector<Worker> usable_workers(const Cluster& cluster) {
  std::vector<Worker> workers = cluster.workers();
  if (workers.empty())
    throw InputError("{} The cluster has no other card. Add a newer one.", cluster.describe_old_cards());
  return workers;
}

DType dtype_for(const Job& job, const std::vector<Worker>& workers) {
  const auto has_bf16 = [](const Worker& worker) { return worker.card->bf16.products > 0; };
  return job::working_dtype_of(
      job.train.precision.value_or(std::ranges::all_of(workers, has_bf16) ? DType::bf16 : DType::f32));
}

void require_fp8(const Job& job, const Model& model, const std::vector<Worker>& workers, bool is_started) {
  for (const models::ParameterGroup& group : model.groups) {
    if (!group.spec().is_quantized() || group.spec().holds_experts()) continue;  // those stay in bf16 anyway
    throw InputError(
        "{} is fp8, whose products do not take quantized weights, such as {}. Use bf16, or set "
        "model.quantize to none.",
        job.locate("train.precision"), quote(group.members().front().piece.parameter.name));
  }
  for (const Worker& worker : workers) {
    if (worker.card->is_cpu() || worker.card->fp8 > 0) continue;
    throw InputError(
        "{} is fp8, but {} has no FP8, which needs compute capability 8.9 (RTX 40 series, L4, H100). Use "
        "bf16{}.",
        job.locate("train.precision"), worker.card->name,
        is_started ? "" : ", or if the card has it, give its fp8 rate in the cluster file");
  }
}

double trained_part_of(const ModelCost& model, DType dtype, bool of_experts) {
  double trained = 0, all = 0;
  for (const GroupCost& group : model.groups) {
    if (group.spec.holds_experts() != of_experts) continue;
    all += group.size_in(dtype);
    if (!group.spec.frozen) trained += group.size_in(dtype);
  }
  return all > 0 ? trained / all : 0;
}

int fewest_experts_of(const Model& model) {
  if (model.routers.empty()) return 0;
  return static_cast<int>(std::ranges::min(model.routers, {}, &models::RouterLoads::experts).experts);
}

// A new checkpoint is whole before the oldest goes, and a stop saves one even with checkpoint.every off. The
// export counts in fp32 unless the job says otherwise, since its dtype can follow from weights not yet seen.
int64_t run_folder_bytes_of(const Job& job, const Model& model, const ModelCost& cost, double saved_bytes) {
  int64_t checkpoint = 0;
  for (const GroupCost& group : cost.groups)
    checkpoint +=
        group.spec.frozen ? 0 : static_cast<int64_t>(static_cast<double>(group.elements) * saved_bytes);
  const int64_t count = job.checkpoint.every.is_on() ? job.checkpoint.keep + 1 : 1;
  return count * checkpoint +
         (job.export_.at_end ? model.export_bytes(job.export_.dtype.value_or(DType::f32), job.export_.merge)
                             : 0);
}

// As a job gives them: none if they are even.
std::vector<double> ratios_of(const std::vector<int64_t>& shares) {
  if (std::ranges::adjacent_find(shares, std::not_equal_to()) == shares.end()) return {};
  return {shares.begin(), shares.end()};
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

Problem::Problem(const Request& request, const Cluster& cluster)
    : job(request.job),
      model(request.model),
      optimizer(request.optimizer),
      purpose(request.purpose),
      is_started(request.is_started),
      cluster(cluster),
      workers(usable_workers(cluster)),
      on_cpus(workers.front().card->is_cpu()),
      uses_all_cards(is_started || workers.size() == 1),
      sequences(job.train.global_batch.value()),
      sequence_length(job.data.sequence_length.value()),
      good_tokens(on_cpus ? kGoodTokensOnCpu : kGoodTokensOnGpu),
      most_micro_batch(std::max<int64_t>(1, good_tokens / sequence_length)),
      layers(static_cast<int>(model.layers)),
      most_tensor_ranks(static_cast<int>(model.most_tensor_ranks())),
      fewest_experts(fewest_experts_of(model)),
      dtype(dtype_for(job, workers)),
      fp8_products(purpose == Purpose::train && job.train.precision == job::kFp8Precision) {
  if (!is_started && job.device && (job.device == job::DeviceChoice::cpu) != on_cpus) {
    throw InputError("{} is {}, but the cluster has {}. Use auto, or another cluster.", job.locate("device"),
                     on_cpus ? "a GPU" : "cpu", on_cpus ? "CPU ranks" : "GPUs");
  }
  if (fp8_products) require_fp8(job, model, workers, is_started);
  given = read_given();
  quantizing_bytes = model.quantizing_bytes();
  trained_part = trained_part_of(whole_cost(), dtype, /*of_experts=*/false);
  trained_part_of_experts = trained_part_of(whole_cost(), dtype, /*of_experts=*/true);
  run_folder_bytes = run_folder_bytes_of(job, model, whole_cost(), optimizer.saved_bytes(dtype));
  for (const auto key : kTierKeys) {
    may_offload = may_offload || job.offload.*key != Tier::device;
    must_offload = must_offload || (job.offload.*key).value_or(Tier::device) != Tier::device;
  }
}

// The keys are checked on the ranks that run, unless the search may cut those into uneven stages. Otherwise
// it is on the fewest ranks that they allow.
Given Problem::read_given() const {
  const Job::Parallel& keys = job.parallel;
  int64_t ranks = fewest_ranks(keys);
  const bool may_be_uneven =
      !is_small() && leaves_layout() && keys.stages.empty() && !keys.data && keys.pipeline > 1;
  if (is_started && (!may_be_uneven || ranks > std::ssize(workers))) ranks = std::ssize(workers);
  if (ranks > std::ssize(workers)) {
    const char* key = !keys.stages.empty() ? "parallel.stages"
                      : keys.data          ? "parallel.data"
                      : keys.expert > 1    ? "parallel.expert"
                      : keys.pipeline      ? "parallel.pipeline"
                                           : "parallel.tensor";
    throw InputError("{} makes the job need {} ranks, but the cluster has {}. Use auto, or a larger cluster.",
                     job.locate(key), ranks, count_of(std::ssize(workers), "card"));
  }
  // Ranks that `data` leaves over are for the search to put in replicas or stages.
  if (is_started && !is_small() && keys.stages.empty() && keys.data && !(keys.tensor && keys.pipeline) &&
      ranks % fewest_ranks(keys) == 0)
    ranks = fewest_ranks(keys);
  const Layout layout = make_layout(job, model, static_cast<int>(ranks));
  Given fixed = {.data = keys.data,
                 .tensor = keys.tensor,
                 .pipeline = keys.pipeline,
                 .expert = keys.expert,
                 .zero = keys.zero,
                 .shard_group = keys.shard_group,
                 .virtual_stages = keys.virtual_stages,
                 .wave = keys.wave,
                 .sequence = keys.sequence,
                 .order = keys.schedule,
                 .micro_batch = job.train.micro_batch,
                 .recompute = job.offload.recompute};
  if (fixed.micro_batch) fixed.micro_batch = std::min(*fixed.micro_batch, sequences);
  for (size_t number = 0; number < keys.stages.size(); ++number) {
    const Stage& stage = layout.stages[number];
    fixed.stages.push_back({static_cast<int>(keys.stages[number].layers.value_or(-1)), stage.ranks,
                            stage.tensor, stage.shares_of_batch(), stage.state_shares});
    if (!keys.stages[number].state_shares.empty() && !fixed.zero) fixed.zero = 3;
  }
  // With its major keys given, the others get their usual values and not the best ones.
  if (fixed.has_layout() && !leaves_layout() && !layout.rotates()) {
    fixed.virtual_stages = layout.segment_count() / layout.stage_count();
    fixed.sequence = fixed.sequence.value_or(true);
    fixed.shard_group = fixed.shard_group.value_or(0);
  }
  return fixed;
}

bool Problem::leaves_layout() const {
  const Job::Parallel& keys = job.parallel;
  if (workers.size() == 1) return false;
  // This order cuts its segments and its waves itself.
  if (keys.schedule == Order::round_robin) return !is_started;
  const bool has_layout = keys.stages.empty() ? keys.data && keys.tensor && keys.pipeline
                                              : keys.stages.front().layers.has_value();
  const bool leaves_experts = fewest_experts > 1 && !keys.expert && keys.data != 1;
  return leaves_experts || !(has_layout && keys.zero && keys.schedule && job.train.micro_batch);
}

bool Problem::is_settled() const {
  const bool takes_all = fewest_ranks(job.parallel) == std::ssize(workers);
  return (!given.has_rivals() || takes_all) && job.train.micro_batch && job.offload.recompute &&
         std::ranges::all_of(kTierKeys, [&](auto key) { return (job.offload.*key).has_value(); });
}

// An emulated GPU has no speed to measure.
bool Problem::is_small() const {
  const double flops = 6 * static_cast<double>(model.active_parameter_count()) *
                       static_cast<double>(sequences * sequence_length);
  return purpose != Purpose::train || flops < kLeastStepFlops ||
         job.device == job::DeviceChoice::cuda_emulated;
}

double Problem::flops_per_step() const {
  return whole_cost().training_flops_per_token() * static_cast<double>(sequences * sequence_length);
}

std::vector<Worker> Problem::workers_of(const Choice& choice) const {
  std::vector<Worker> in_use;
  for (const int worker : choice.workers_by_rank()) in_use.push_back(workers[worker]);
  return in_use;
}

Job Problem::job_for(const Choice& choice) const {
  Job result = job;
  result.train.precision = fp8_products ? job::kFp8Precision : dtype;
  if (on_cpus) result.device = job::DeviceChoice::cpu;
  Job::Parallel& keys = result.parallel;
  const Settings& settings = choice.settings;
  const std::vector<int> in_use = choice.workers_by_rank();
  const bool is_listed = !keys.stages.empty();
  keys.stages.resize(choice.stages.size());
  for (size_t number = 0; number < choice.stages.size(); ++number) {
    const Choice::Stage& chosen = choice.stages[number];
    Job::Stage& stage = keys.stages[number];
    if (!is_listed) {
      stage = {.tensor = chosen.tensor,
               .batch_shares = ratios_of(chosen.batch_shares),
               .state_shares = ratios_of(chosen.state_shares)};
      for (const int worker : chosen.workers)
        stage.ranks.push_back(std::ranges::lower_bound(in_use, worker) - in_use.begin());
    }
    stage.layers = chosen.layers;
  }
  const auto count = static_cast<int>(choice.stages.size());
  const bool rotates = settings.order == Order::round_robin;
  if (rotates ||
      (!is_listed && count * settings.virtual_stages <= layers + 2 &&
       has_shorthand(keys.stages, balance_stages(whole_cost().units, count, settings.virtual_stages)))) {
    keys.tensor = keys.stages.front().tensor;
    keys.data = std::ssize(keys.stages.front().ranks) / *keys.tensor;
    keys.pipeline = count;
    keys.stages.clear();
  }
  keys.expert = settings.expert;
  keys.zero = settings.zero;
  keys.shard_group = settings.shard_group;
  keys.sequence = settings.sequence;
  keys.schedule = settings.order;
  keys.virtual_stages = settings.virtual_stages;
  if (settings.wave > 0) keys.wave = settings.wave;
  result.train.micro_batch = settings.micro_batch;
  if (choice.spared_blocks() == 0) result.offload.recompute = settings.recompute;
  const offload::TierWishes tiers = tiers_for(settings);
  result.offload.parameters = tiers.weights;
  result.offload.gradients = tiers.gradients;
  result.offload.optimizer = tiers.optimizer;
  result.offload.activations = tiers.activations;
  return result;
}

offload::TierWishes Problem::tiers_for(const Settings& settings) const {
  const auto open_from = [&](Offloading level, const Auto<Tier>& key) {
    return settings.offloading >= level ? key : key.value_or(Tier::device);
  };
  const Job::Offload& keys = job.offload;
  return {settings.order == Order::round_robin ? Tier::host : open_from(Offloading::state, keys.parameters),
          open_from(Offloading::state, keys.gradients), open_from(Offloading::optimizer, keys.optimizer),
          open_from(Offloading::all, keys.activations)};
}

Cluster with_budgets(Cluster cluster, const Job::Memory& budgets) {
  for (NodeGroup& node : cluster.nodes) {
    node.host_budget_bytes = budgets.host.value_or(INT64_MAX);
    for (Card& card : node.cards) card.budget_bytes = budgets.device.value_or(INT64_MAX);
  }
  return cluster;
}

}  // namespace strata::planner
