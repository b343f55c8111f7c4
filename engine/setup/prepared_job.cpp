#include "engine/setup/prepared_job.h"

#include <algorithm>
#include <cmath>

#include "core/cpu/cpu_device.h"
#include "engine/setup/open_device.h"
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

}  // namespace

PreparedJob::PreparedJob(Job job, Purpose purpose, const ModelInputs& inputs, const Environment& environment,
                         Reporter& reporter)
    : job_(std::move(job)), model_(inputs.model()), device_(environment.device) {
  reporter.fact("model", inputs.describe());
  job_.data.sequence_length = resolve_sequence_length(job_, model_, reporter);
  if (device_ == nullptr) {
    own_device_ = open_device(job_, model_, reporter);
    device_ = own_device_.get();
  }
  plan_ = make_plan(job_, purpose, model_, *device_);

  job_.device = choice_for(device_->info());
  job_.threads = thread_count(job_);
  job_.train.precision = plan_.shape.dtype;
  job_.train.micro_batch = plan_.micro_batch;
  job_.offload.recompute = plan_.recompute;
  job_.memory.host = job_.memory.host.value_or(host_memory().total_bytes);
  if (!device_->info().shares_host_memory)
    job_.memory.device = job_.memory.device.value_or(device_->info().total_bytes);

  reporter.fact("device", device_->info().description);
  if (!device_->info().shares_host_memory)
    reporter.fact("attention", describe_attention(*device_, model_, plan_.shape.dtype));
  reporter.fact("plan", plan_.describe());
  reporter.fact("memory", plan_.describe_memory());
}

std::unique_ptr<Engine> PreparedJob::start(const std::optional<WeightReader>& weights) const {
  return std::make_unique<Engine>(*device_, model_, plan_,
                                  [&](const Parameter& parameter, int64_t first, std::span<float> values) {
                                    if (weights) return weights->read(parameter, first, values);
                                    draw_weights(parameter, job_.seed, first, values, thread_count(job_));
                                  });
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
