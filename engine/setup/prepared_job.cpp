#include "engine/setup/prepared_job.h"

#include <algorithm>

#include "core/cpu/cpu_device.h"
#include "core/text.h"
#include "engine/setup/agreement.h"
#include "engine/setup/cores.h"
#include "engine/setup/describe_plan.h"
#include "engine/setup/make_layout.h"
#include "engine/setup/make_plan.h"
#include "engine/setup/open_device.h"
#include "engine/setup/round_robin.h"
#include "engine/setup/summary.h"
#include "models/build_model.h"

namespace strata {
namespace {

DeviceChoice choice_for(const DeviceInfo& device) {
  if (device.kind == "cpu") return DeviceChoice::cpu;
  return device.kind == "cuda" ? DeviceChoice::cuda : DeviceChoice::cuda_emulated;
}

StoreOptions store_for(const Job& job, Purpose purpose, const Environment& environment) {
  StoreOptions store = {
      .folders = job.offload.nvme_paths, .engine = job.offload.io, .system_calls = environment.system_calls};
  if (store.folders.empty())
    store.folders = {purpose == Purpose::train ? job.output : environment.cache_folder};
  return store;
}

TensorShare tensor_share_of(const Layout& layout, int rank) {
  for (const Stage& stage : layout.stages) {
    const auto found = std::find(stage.ranks.begin(), stage.ranks.end(), rank);
    if (found != stage.ranks.end())
      return {static_cast<int>(found - stage.ranks.begin()) % stage.tensor, stage.tensor,
              layout.splits_sequence};
  }
  return {};
}

}  // namespace

PreparedJob::PreparedJob(Job job, Purpose purpose, const ModelInputs& inputs, const Environment& environment,
                         Ranks& ranks, const EarlierRun& earlier)
    : job_(std::move(job)),
      inputs_(inputs),
      environment_(environment),
      ranks_(ranks),
      device_(environment.device),
      store_(store_for(job_, purpose, environment)) {
  Reporter& reporter = ranks.reporter();
  agree_on_model(ranks, inputs.model());
  reporter.fact("model", inputs.describe());
  const Layout layout = ranks.together([&] {
    job_.data.sequence_length = resolve_sequence_length(job_, inputs.model(), reporter);
    check_one_host(job_, ranks);
    return make_layout(job_, inputs.model(), ranks.size());
  });
  model_ = split_model(inputs.model(), tensor_share_of(layout, ranks.rank()));
  mention_idle_keys(job_, layout, reporter);
  settle_device();
  settle_plan(purpose, layout, earlier);
  record_choices();

  report_setup(job_, plan_, model_, *device_, ranks);
  teams_.emplace(*device_, plan_.seat(), ranks.group());
}

void PreparedJob::settle_device() {
  const int cores = share_cores(ranks_, environment_.bound_by_mpirun);
  job_.threads = job_.threads.value_or(cores);
  ranks_.together([&] {
    if (device_ != nullptr) return;
    own_device_ = open_device(job_, model_, ranks_.reporter(), ranks_.local_rank());
    device_ = own_device_.get();
  });
  ranks_.expect_same("the kind of device", device_->info().kind,
                     "Start one rank for each GPU, or set device: cpu.");
  job_.device = choice_for(device_->info());
  const std::vector<DType> dtypes = ranks_.share(working_dtype(job_, *device_));
  job_.train.precision = std::count(dtypes.begin(), dtypes.end(), DType::f32) > 0 ? DType::f32 : DType::bf16;
}

void PreparedJob::settle_plan(Purpose purpose, const Layout& layout, const EarlierRun& earlier) {
  const auto plan = [&](const Job& job, const Layout& its_layout) {
    plan_ = make_plan(
        {job, purpose, its_layout, inputs_.model(), model_, *device_, store_, earlier.shared_memory_bytes},
        ranks_);
  };
  const std::optional<Job> as_before =
      earlier.checkpoint != nullptr ? with_earlier_choices(job_, layout, *earlier.checkpoint) : std::nullopt;
  if (!as_before) return plan(job_, layout);
  try {
    plan(*as_before,
         ranks_.together([&] { return make_layout(*as_before, inputs_.model(), ranks_.size()); }));
  } catch (const InputError&) {
    plan(job_, layout);
    ranks_.reporter().notice(
        "The checkpoint's micro-batch, order and wave no longer fit, so they are chosen anew. That changes "
        "the order of sums.");
  }
}

void PreparedJob::record_choices() {
  job_.train.micro_batch = plan_.micro_batch;
  record_layout(plan_.plan.layout, job_.parallel);
  job_.offload.recompute = plan_.recompute;
  const std::vector<TierWishes> tiers = ranks_.share(common_tiers(plan_));
  const auto record = [&](Auto<Tier>& key, std::optional<Tier> TierWishes::*kind) {
    const auto agrees = [&](const TierWishes& each) { return each.*kind == tiers.front().*kind; };
    if (!key && std::ranges::all_of(tiers, agrees)) key = tiers.front().*kind;
  };
  record(job_.offload.parameters, &TierWishes::weights);
  record(job_.offload.gradients, &TierWishes::gradients);
  record(job_.offload.optimizer, &TierWishes::optimizer);
  record(job_.offload.activations, &TierWishes::activations);
  job_.memory.host = job_.memory.host.value_or(host_memory().total_bytes);
  if (!device_->info().shares_host_memory)
    job_.memory.device = job_.memory.device.value_or(device_->info().total_bytes);
}

Job PreparedJob::job_of_all_ranks() const {
  Job job = job_;
  for (Auto<int64_t>* own : {&job.threads, &job.memory.device, &job.memory.host}) {
    const std::vector<int64_t> all = ranks_.share(own->value_or(0));
    if (std::count(all.begin(), all.end(), all.front()) < ranks_.size()) own->reset();
  }
  return job;
}

std::optional<InitialWeights> PreparedJob::open_weights() const {
  auto weights = ranks_.together([&] { return inputs_.open_weights(ranks_.reporter()); });
  if (weights) agree_on_weights(ranks_, inputs_.model(), *weights);
  return weights;
}

std::unique_ptr<Engine> PreparedJob::start(const std::optional<InitialWeights>& weights) const {
  return start_with(inputs_.initial_weights(job_, weights));
}

std::unique_ptr<Engine> PreparedJob::start_with(const ReadParameter& initial) const {
  const EngineOptions options = {
      .seed = static_cast<uint64_t>(job_.seed),
      .host = {thread_count(job_), environment_.disturbance_seed, &ranks_.vitals()},
      .store = store_,
      .shared = share_memory(shared_bytes(plan_.programs.front()), ranks_)};
  return ranks_.together([&] {
    return std::make_unique<Engine>(*device_, model_, plan_, *teams_, options, initial, ranks_.reporter());
  });
}

}  // namespace strata
