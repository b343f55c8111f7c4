#include "tests/engine/runs.h"

#include <cmath>

#include "models/files/weight_files.h"

namespace strata {
namespace {

void expect_within(const Outcome& actual, const Outcome& expected, double loss, double norm, double weight) {
  ASSERT_EQ(actual.steps.size(), expected.steps.size());
  for (size_t i = 0; i < expected.steps.size(); ++i) {
    const StepMetrics& step = expected.steps[i];
    EXPECT_NEAR(actual.steps[i].loss, step.loss, loss * step.loss) << "step " << i + 1;
    EXPECT_NEAR(actual.steps[i].grad_norm, step.grad_norm, norm * step.grad_norm) << "step " << i + 1;
    EXPECT_DOUBLE_EQ(actual.steps[i].lr, step.lr) << "step " << i + 1;
  }
  ASSERT_FALSE(expected.weights.empty());
  ASSERT_EQ(actual.weights.size(), expected.weights.size());
  for (const auto& [name, values] : expected.weights) {
    const std::vector<float>& got = actual.weights.at(name);
    ASSERT_EQ(got.size(), values.size()) << name;
    for (size_t i = 0; i < values.size(); ++i)
      ASSERT_NEAR(got[i], values[i], weight) << name << "[" << i << "]";
  }
}

double distance(const Weights& a, const Weights& b) {
  double sum = 0;
  for (const auto& [name, values] : a) {
    for (size_t i = 0; i < values.size(); ++i) sum += std::pow(values[i] - b.at(name).at(i), 2);
  }
  return std::sqrt(sum);
}

}  // namespace

Weights read_weights(const std::filesystem::path& folder) {
  Weights weights;
  Reporter reporter;
  for (const WeightFile& file : open_weight_files(folder, reporter)) {
    for (const StoredTensor& tensor : file.tensors) {
      const DType dtype = float_dtype_of(tensor.type).value();
      std::string bytes(tensor.bytes, '\0');
      file.file.read_at(tensor.offset, bytes.data(), tensor.bytes);
      std::vector<float>& values = weights[tensor.name];
      values.resize(tensor.bytes / size_of(dtype));
      decode_floats(bytes.data(), dtype, static_cast<int64_t>(values.size()), values.data());
    }
  }
  return weights;
}

Job reference_job(const std::string& name) {
  Job job = {.device = DeviceChoice::cpu, .threads = 2};
  job.model.from = "tests/references/" + name + "/model";
  job.data = {
      .train = "tests/references/rows.jsonl", .sequence_length = 24, .shuffle = false, .packing = false};
  job.train = {.steps = 10, .global_batch = 4, .precision = DType::f32};
  job.optimizer = {.lr = 1e-3, .eps = 1e-5, .schedule = RateSchedule::constant, .warmup_steps = 2};
  job.export_.dtype = DType::f32;
  return job;
}

Outcome run(Job job, Device* device) {
  const TemporaryFolder folder;
  job.output = folder.path() / "run";
  Outcome outcome;
  train(job, {.hub = {.offline = true}, .cache_folder = folder.path() / "cache", .device = device}, outcome);
  outcome.weights = read_weights(job.output / "model");
  return outcome;
}

void expect_close(const Outcome& actual, const Outcome& expected) {
  expect_within(actual, expected, 1e-5, 1e-4, 1e-5);
}

void expect_bf16_close(const Outcome& actual, const Outcome& in_fp32, Job job) {
  double norm_error = 0;
  for (size_t i = 0; i < in_fp32.steps.size(); ++i) {
    const StepMetrics& step = in_fp32.steps[i];
    EXPECT_NEAR(actual.steps.at(i).loss, step.loss, 0.01 * step.loss) << "step " << i + 1;
    norm_error += std::abs(actual.steps.at(i).grad_norm / step.grad_norm - 1) /
                  static_cast<double>(in_fp32.steps.size());
  }
  EXPECT_LT(norm_error, 0.05);
  testing::Test::RecordProperty("norm_error", std::to_string(norm_error));
  job.optimizer.lr = 0;
  job.train.steps = 1;
  const Weights initial = run(job).weights;
  EXPECT_LT(distance(actual.weights, in_fp32.weights), 0.1 * distance(initial, in_fp32.weights));
}

void expect_same_bits(const Outcome& actual, const Outcome& expected) {
  expect_within(actual, expected, 0, 0, 0);
}

}  // namespace strata
