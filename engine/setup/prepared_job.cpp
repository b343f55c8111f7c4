#include "engine/setup/prepared_job.h"

#include <algorithm>

#include "checkpoint/levels.h"
#include "core/cpu/cpu_device.h"
#include "engine/setup/agreement.h"
#include "engine/setup/summary.h"
#include "job/keys.h"
#include "job/yaml.h"
#include "models/build_model.h"
#include "planner/compile.h"
#include "planner/keys/make_layout.h"

namespace strata::engine {
namespace {

static_assert(planner::kHeldCheckpoints == checkpoint::kGenerations);

// A resumed run mentions a plan that is this much faster than its own, which takes more than a profile's
// noise.
constexpr double kGainToMention = 1.15;

void check_balancing(const Job& job, const Model& model) {
  if (job.train.router_loss > 0 && model.routers.empty()) {
    throw InputError("{} is {}, but this model has no experts. Use auto.", job.locate("train.router_loss"),
                     *job.train.router_loss);
  }
  if (job.train.router_bias_rate > 0 &&
      std::ranges::none_of(model.trained_parameters(), &models::Parameter::follows_loads)) {
    throw InputError(
        "{} is {}, but no router's bias is trained: only sigmoid routers have one, and model.lora and "
        "model.freeze keep it as it is. Use auto.",
        job.locate("train.router_bias_rate"), *job.train.router_bias_rate);
  }
}

job::DeviceChoice choice_for(const DeviceInfo& device) {
  if (device.kind == "cpu") return job::DeviceChoice::cpu;
  return device.kind == "cuda" ? job::DeviceChoice::cuda : job::DeviceChoice::cuda_emulated;
}

// The same memory on every rank, or null for 0 bytes. It lies on the NUMA nodes of them all.
std::unique_ptr<SharedMemory> share_memory(int64_t bytes, Ranks& ranks) {
  if (bytes == 0) return nullptr;
  auto made = ranks.together([&] { return ranks.is_first() ? SharedMemory::create(bytes) : nullptr; });
  const SharedMemory::Address address = ranks.of_first(made ? made->address() : SharedMemory::Address());
  return ranks.together([&] {
    auto memory = made ? std::move(made) : SharedMemory::attach(address);
    memory->claim(ranks.rank(), ranks.size());
    return memory;
  });
}

template <typename Value>
Auto<Value> same_or_none(const Auto<Value>& a, const Auto<Value>& b) {
  return a == b ? a : std::nullopt;
}

constexpr std::string_view kKeysOfStep[] = {"device", "data.sequence_length", "train.global_batch",
                                            "train.precision"};

bool is_chosen(const job::JobKey& key) {
  return (key.section() == "parallel" && key.name != "parallel.expert_order") ||
         key.name == "train.micro_batch";
}

// Stages that the job lists get the layers that they had.
void fill_in_layers(std::vector<Job::Stage>& stages, const std::vector<Job::Stage>& before) {
  if (!std::ranges::equal(stages, before, {}, &Job::Stage::ranks, &Job::Stage::ranks)) return;
  for (size_t number = 0; number < stages.size(); ++number) {
    if (!stages[number].layers) stages[number].layers = before[number].layers;
  }
}

// The job with the checkpoint's values for the layout, the micro-batch, the order and the wave, where they
// were `auto` then too. Nothing if one of them was given then, and is `auto` now.
std::optional<Job> with_earlier_plan(Job job, const checkpoint::Manifest& checkpoint) {
  for (const job::JobKey& key : job::job_keys()) {
    const job::Setting now = key.type.write(job);
    const checkpoint::SavedSetting* before = checkpoint.find_setting(key.name);
    if (!is_chosen(key) || before == nullptr || before->value == job::to_flow_yaml(now)) continue;
    Job earlier = job;
    if (!key.type.read(job::parse_yaml(before->value, "the checkpoint"), {}, earlier)) return std::nullopt;
    const bool is_stages = key.name == "parallel.stages";
    // Format 1 records what a search chose as given.
    const bool was_auto = before->was_auto || checkpoint.format == 1;
    if (is_stages && !job.parallel.stages.empty()) {
      fill_in_layers(job.parallel.stages, earlier.parallel.stages);
    } else if (was_auto && (is_stages || now.is_auto())) {
      job = std::move(earlier);
    } else if (now.is_auto()) {
      return std::nullopt;
    }
  }
  return job;
}

// Whether a job, with nothing left `auto`, sums in the order that the checkpoint's did.
bool has_same_plan(const Job& resolved, const checkpoint::Manifest& checkpoint) {
  return std::ranges::all_of(job::job_keys(), [&](const job::JobKey& key) {
    if (!is_chosen(key) && std::ranges::count(kKeysOfStep, key.name) == 0) return true;
    const std::string now = key.text_in(resolved);
    return checkpoint.value_of(key.name).value_or(now) == now;  // a key may be newer than the checkpoint
  });
}

}  // namespace

PreparedJob::PreparedJob(const Job& job, Purpose purpose, const ModelInputs& inputs,
                         const Environment& environment, Ranks& ranks, const EarlierRun& earlier)
    : inputs_(inputs), environment_(environment), ranks_(ranks), device_(job, purpose, environment, ranks) {
  agree_on_model(ranks, inputs.model());
  ranks.reporter().fact("model", inputs.describe());
  ranks.together([&] {
    resolve_sequence_length(job, inputs.model(), ranks.reporter());
    if (purpose == Purpose::train) check_balancing(job, inputs.model());
  });

  if (earlier.measured != nullptr) machines().replace_profile(*earlier.measured);
  planned_ = std::make_unique<planner::PlannedJob>(
      job, inputs.model(), make_optimizer(job.optimizer)->state(), purpose, device_.machines(), device());
  was_searched_ = planned_->problem().cluster.has_rates && planned_->problem().leaves_layout();
  if (const planner::Findings& findings = planned_->findings();
      earlier.checkpoint == nullptr && findings.simulated > 0) {
    ranks.reporter().fact("planner",
                          fmt::format("chose among {} simulated plans, and predicts {:.3g} s a step",
                                      findings.simulated, findings.plans.front().prediction.step_seconds));
  }
  if (earlier.checkpoint != nullptr && earlier.checkpoint->ranks == ranks.size() &&
      (earlier.measured == nullptr || !planned_->fits_now(device(), earlier.shared_memory_bytes)))
    keep_earlier_plan(job, earlier);
  job_ = with_plan(job, *planned_);

  const Plan draft = planned_->problem().draft(planned_->choice()).plan;
  const RankPlan own(draft, ranks.rank());
  const planner::Split split = planner::Split::of(own.stage(), draft.layout);
  model_ = split_model(inputs.model(), {own.tensor_index(), split.tensor, split.sequence, own.overlaps()},
                       {own.expert_index(), split.expert, split.expert_ratios, job.parallel.expert_order});
  device_.self_test(job, model_, draft.dtype, planned_->problem().fp8_products);
  connect(own);
  // A round-robin plan that had to recompute more has other segments, and so may have other peers. Those take
  // memory too.
  for (bool has_grown = true; has_grown;) {
    const int64_t taken = process_groups_->device_bytes();
    plan_ = planned_->compile(model_, device(), earlier.shared_memory_bytes, taken);
    for (const Program& program : plan_.programs) process_groups_->connect_peers(program);
    has_grown = ranks.group().max(process_groups_->device_bytes() - taken) > 0;
  }
  device_.prepare_kernels(model_, plan_.shape, purpose == Purpose::train);
  record_tiers();
  report_setup(job_, plan_, model_, device(), ranks);
}

// Before the arenas are sized, since communicators take device memory too.
void PreparedJob::connect(const RankPlan& draft) {
  process_groups_.emplace(device(), draft, ranks_.group());
  if (device().info().shares_host_memory || (draft.layout().stage_count() == 1 && draft.staging_bytes() == 0))
    return;
  for (const ProgramKind kind : planner::kinds_for(draft.plan().purpose))
    process_groups_->connect_peers(planner::lay_out_communication(draft, kind));
}

// A run that goes on keeps the plan that it had, since a plan decides the order of sums.
void PreparedJob::keep_earlier_plan(const Job& job, const EarlierRun& earlier) {
  const std::optional<Job> as_before = with_earlier_plan(job, *earlier.checkpoint);
  if (!as_before || has_same_plan(with_plan(job, *planned_), *earlier.checkpoint)) return;
  const auto give_up = [&](std::string_view reason) {
    ranks_.reporter().notice(
        fmt::format("The checkpoint's micro-batch, order and wave {}, so they are chosen anew. That changes "
                    "the order of sums.",
                    reason));
  };
  std::unique_ptr<planner::PlannedJob> kept;
  try {
    kept = std::make_unique<planner::PlannedJob>(*as_before, inputs_.model(),
                                                 make_optimizer(job.optimizer)->state(), Purpose::train,
                                                 device_.machines(), device());
  } catch (const planner::DoesNotFit&) {
    return give_up("no longer fit");
  } catch (const InputError&) {
    return give_up("do not go with the job's keys");
  }
  if (!has_same_plan(with_plan(*as_before, *kept), *earlier.checkpoint)) return;
  if (!kept->fits_now(device(), earlier.shared_memory_bytes)) return give_up("no longer fit");
  if (ranks_.of_first(planned_->findings().simulated) > 0) compare_with_best(*kept);
  planned_ = std::move(kept);
}

void PreparedJob::compare_with_best(planner::PlannedJob& kept) {
  Reporter& reporter = ranks_.reporter();
  try {
    kept.simulate(device());
  } catch (const InputError&) {
    return reporter.fact("planner", "keeps the plan that the run had, which is too large to simulate");
  }
  const double own = kept.findings().plans.front().prediction.step_seconds,
               best = planned_->findings().plans.front().prediction.step_seconds;
  reporter.fact("planner", fmt::format("keeps the plan that the run had, and predicts {:.3g} s a step", own));
  if (own > kGainToMention * best) {
    reporter.notice(
        fmt::format("Another plan would take {:.3g} s a step, but change the order of sums. To go on with "
                    "it, train the job that strata plan --out writes.",
                    best));
  }
}

Job PreparedJob::with_plan(Job job, const planner::PlannedJob& planned) const {
  const Job keys = planned.problem().job_for(planned.choice());
  const planner::CompiledPlan draft = planned.problem().draft(planned.choice());
  job.device = choice_for(device().info());
  job.threads = device_.threads();
  job.train.precision = keys.train.precision;
  job.train.micro_batch = draft.micro_batch;
  job.parallel = keys.parallel;
  planner::record_layout(draft.plan.layout, job.parallel);
  return job;
}

// A key stays `auto` where it differs between units or ranks.
void PreparedJob::record_tiers() {
  job_.offload.recompute = common_recomputation(plan_.plan);
  const offload::TierWishes tiers = common_tiers(plan_);
  const auto record = [&](Auto<Tier>& key, std::optional<Tier> offload::TierWishes::*kind) {
    const Auto<Tier> common = ranks_.group().combine(tiers.*kind, same_or_none<Tier>);
    if (!key) key = common;
  };
  record(job_.offload.parameters, &offload::TierWishes::weights);
  record(job_.offload.gradients, &offload::TierWishes::gradients);
  record(job_.offload.optimizer, &offload::TierWishes::optimizer);
  record(job_.offload.activations, &offload::TierWishes::activations);
  job_.memory.host = job_.memory.host.value_or(host_memory().total_bytes);
  if (!device().info().shares_host_memory)
    job_.memory.device = job_.memory.device.value_or(device().info().total_bytes);
}

Job PreparedJob::job_of_all_ranks() const {
  Job job = job_;
  for (Auto<int64_t>* own : {&job.threads, &job.memory.device, &job.memory.host})
    *own = ranks_.group().combine(*own, same_or_none<int64_t>);
  return job;
}

void PreparedJob::check_could_plan(const Job& job, const std::string& name) const {
  ranks_.together([&] { resolve_sequence_length(job, inputs_.model(), ranks_.reporter()); });
  try {
    const planner::PlannedJob planned(job, inputs_.model(), make_optimizer(job.optimizer)->state(),
                                      Purpose::train, device_.machines(), device());
  } catch (const planner::DoesNotFit& error) {
    throw Shared<InputError>("{}: {}", name, error.what());
  }
}

std::optional<InitialWeights> PreparedJob::open_weights() const {
  auto weights = ranks_.together([&] { return inputs_.open_weights(ranks_.reporter()); });
  if (weights) agree_on_weights(ranks_, inputs_.model(), *weights);
  return weights;
}

std::unique_ptr<Engine> PreparedJob::start(const std::optional<InitialWeights>& weights) const {
  return start_with(inputs_.initial_weights(job_, weights), weights ? weights->quantized : nullptr);
}

std::unique_ptr<Engine> PreparedJob::start_with(const models::ReadParameter& initial,
                                                const models::ReadQuantized& quantized) const {
  const EngineOptions options = {
      .seed = static_cast<uint64_t>(job_.seed),
      .optimizer = job_.optimizer,
      .router_loss = job_.train.router_loss.value_or(0),
      .router_bias_rate = job_.train.router_bias_rate.value_or(0),
      .z_loss = job_.train.z_loss,
      .host = {thread_count(job_), environment_.disturbance_seed, &ranks_.vitals()},
      .store = device_.machines().store(),
      .shared = share_memory(shared_bytes(plan_.programs.front()), ranks_),
      .quantized = quantized};
  return ranks_.together([&] {
    return std::make_unique<Engine>(device(), model_, plan_, *process_groups_, options, initial,
                                    ranks_.reporter());
  });
}

std::optional<double> PreparedJob::predict_step() {
  if (planned_->problem().is_small()) return {};
  planned_->simulate(device());
  return planned_->findings().plans.front().prediction.step_seconds;
}

}  // namespace strata::engine
