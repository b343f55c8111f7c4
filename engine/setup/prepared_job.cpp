#include "engine/setup/prepared_job.h"

#include <algorithm>
#include <cmath>

#include "core/cpu/cpu_device.h"
#include "engine/setup/agreement.h"
#include "engine/setup/cores.h"
#include "engine/setup/make_layout.h"
#include "engine/setup/open_device.h"
#include "models/build_model.h"
#include "models/random_weights.h"

namespace strata {
namespace {

DeviceChoice choice_for(const DeviceInfo& device) {
  if (device.kind == "cpu") return DeviceChoice::cpu;
  return device.kind == "cuda" ? DeviceChoice::cuda : DeviceChoice::cuda_emulated;
}

std::string describe_attention(Device& device, const Model& model, DType dtype) {
  std::string text;
  for (const ops::AttentionShape& shape : model.attention_shapes) {
    const std::string part = device.describe_attention(shape, dtype);
    if (text.find(part) == std::string::npos) text += (text.empty() ? "" : "; ") + part;
  }
  return text;
}

std::string describe_fullest(const CompiledPlan& plan, Ranks& ranks) {
  const std::vector<int64_t> bytes = ranks.share(arena_bytes(plan.programs)[static_cast<int>(Tier::device)]);
  const auto fullest = std::max_element(bytes.begin(), bytes.end()) - bytes.begin();
  const std::string text =
      ranks.group().all_gather(ranks.rank() == fullest ? plan.describe_memory() : "")[fullest];
  return ranks.size() == 1 ? text : fmt::format("on rank {}, which has the most, {}", fullest, text);
}

TensorShare share_of(const Layout& layout, int rank) {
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
                         Ranks& ranks)
    : job_(std::move(job)),
      inputs_(inputs),
      environment_(environment),
      ranks_(ranks),
      device_(environment.device) {
  Reporter& reporter = ranks.reporter();
  agree_on_model(ranks, inputs.model());
  reporter.fact("model", inputs.describe());
  const Layout layout = ranks.together([&] {
    job_.data.sequence_length = resolve_sequence_length(job_, inputs.model(), reporter);
    return make_layout(job_, inputs.model(), ranks.size());
  });
  model_ = split_model(inputs.model(), share_of(layout, ranks.rank()));
  mention_idle_keys(job_, layout, reporter);
  settle_device();
  plan_ = make_plan({job_, purpose, layout, inputs.model(), model_, *device_}, ranks);
  record_choices();

  reporter.fact("device", device_->info().description);
  if (!device_->info().shares_host_memory)
    reporter.fact("attention", describe_attention(*device_, model_, plan_.shape.dtype));
  if (ranks.size() > 1) reporter.fact("layout", describe(plan_.plan.layout, job_.parallel));
  reporter.fact("plan", plan_.describe());
  reporter.fact("memory", describe_fullest(plan_, ranks));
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
  const std::vector<DType> dtypes = ranks_.share(working_dtype(job_, *device_));
  job_.train.precision = std::count(dtypes.begin(), dtypes.end(), DType::f32) > 0 ? DType::f32 : DType::bf16;
}

void PreparedJob::record_choices() {
  job_.device = choice_for(device_->info());
  job_.train.micro_batch = plan_.micro_batch;
  record_layout(plan_.plan.layout, job_.parallel);
  job_.offload.recompute = plan_.recompute;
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

// The cache has a lock, so one rank tokenizes while those that share its cache wait.
std::unique_ptr<Samples> PreparedJob::open_samples(Samples::Part part) const {
  auto samples = ranks_.together(
      [&] { return std::make_unique<Samples>(job_, part, inputs_, environment_, ranks_.reporter()); });
  agree_on_data(ranks_, part == Samples::Part::train ? "data.train" : "data.eval", samples->dataset());
  return samples;
}

std::optional<WeightReader> PreparedJob::open_weights() const {
  auto weights = ranks_.together([&] { return inputs_.open_weights(ranks_.reporter()); });
  if (weights) agree_on_weights(ranks_, model_, *weights);
  return weights;
}

std::unique_ptr<Engine> PreparedJob::start(const std::optional<WeightReader>& weights) const {
  const auto initial = [&](const Parameter& parameter, int64_t first, std::span<float> values) {
    if (weights) return weights->read(parameter, first, values);
    draw_weights(parameter, job_.seed, first, values, thread_count(job_));
  };
  return ranks_.together([&] { return std::make_unique<Engine>(*device_, model_, plan_, *teams_, initial); });
}

Evaluation evaluate_on(Engine& engine, Samples& samples, int64_t global_batch) {
  double total = 0;
  int64_t targets = 0;
  for (int64_t first = 0; first < samples.sequences_per_epoch(); first += global_batch) {
    const auto sequences = samples.read(first, std::min(global_batch, samples.sequences_per_epoch() - first));
    total += engine.total_loss(sequences);
    targets += count_targets(sequences);
  }
  const double loss = total / static_cast<double>(targets);
  return {.loss = loss, .perplexity = std::exp(loss), .tokens = targets};
}

}  // namespace strata
