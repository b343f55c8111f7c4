#include "tests/engine/runs.h"

#include <algorithm>
#include <cmath>

#include "core/json_fields.h"
#include "engine/checkpoints/tools.h"
#include "job/settings_reader.h"
#include "job/yaml.h"
#include "models/files/model_writer.h"

namespace strata {
namespace {

void expect_within(const Outcome& actual, const Outcome& expected, double loss, double norm, double weight) {
  ASSERT_EQ(actual.steps.size(), expected.steps.size());
  for (size_t i = 0; i < expected.steps.size(); ++i) {
    const StepMetrics& step = expected.steps[i];
    EXPECT_NEAR(actual.steps[i].loss, step.loss, loss * step.loss) << "step " << i + 1;
    EXPECT_NEAR(actual.steps[i].grad_norm, step.grad_norm, norm * step.grad_norm) << "step " << i + 1;
    EXPECT_NEAR(actual.steps[i].routing.loss, step.routing.loss, loss * step.routing.loss)
        << "step " << i + 1;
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
  Reporter reporter;
  return read_weights(open_weight_files(folder, reporter));
}

Weights read_weights(const std::vector<WeightFile>& files) {
  Weights weights;
  for (const WeightFile& file : files) {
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

Outcome steps_in(const Json& expected) {
  Outcome outcome;
  for (size_t i = 0; i < 10; ++i) {
    const auto at = [&](const char* key) { return *expected.find(key)->array()->at(i).real(); };
    outcome.steps.push_back({.loss = at("loss"), .grad_norm = at("grad_norm"), .lr = at("lr")});
    if (expected.find("router_loss") != nullptr) outcome.steps.back().routing.loss = at("router_loss");
  }
  return outcome;
}

Job reference_job(const std::string& name) {
  Job job = {.device = DeviceChoice::cpu, .threads = 2};
  job.model.from = "tests/references/" + name + "/model";
  job.data = {
      .train = "tests/references/rows.jsonl", .sequence_length = 24, .shuffle = false, .packing = false};
  if (const fs::path own = "tests/references/" + name + "/rows.jsonl"; !name.empty() && fs::exists(own)) {
    job.data.train = own;
    job.data.sequence_length = 140;
  }
  job.train = {.steps = 10, .global_batch = 4, .precision = DType::f32};
  job.optimizer = {.lr = 1e-3, .eps = 1e-5, .schedule = RateSchedule::constant, .warmup_steps = 2};
  job.export_.dtype = DType::f32;
  const fs::path expected = "tests/references/" + name + "/expected.json";
  const Json keys = fs::exists(expected) ? member_at(Json::read(expected), "train") : Json();
  return keys.is_null() ? job : with(job, "train: " + keys.dump(1));
}

Job with(Job job, const std::string& keys) {
  apply_settings(parse_yaml("{" + keys + "}", "test"), {}, job);
  return job;
}

Job fp8_job(const std::string& config) {
  Job job = reference_job("");
  job.model.from.clear();
  return with(job,
              "train: {steps: 4, precision: fp8}, model.config: {vocab_size: 67, initializer_range: 0.1, "
              "hidden_size: 32, intermediate_size: 64, num_hidden_layers: 2, num_attention_heads: 4, "
              "num_key_value_heads: 4, " +
                  config + "}");
}

Outcome run(Job job, Device* device) {
  return run_in({.device = device}, std::move(job));
}

Outcome run_in(Environment environment, Job job) {
  const TemporaryFolder folder;
  job.output = folder.path() / "run";
  Outcome outcome;
  environment.hub.offline = true;
  environment.cache_folder = folder.path() / "cache";
  train(job, environment, outcome);
  outcome.weights = read_weights(job.output / "model");
  return outcome;
}

Weights untrained(Job job) {
  job.optimizer.lr = 0;
  job.train.router_bias_rate = 0;
  job.train.steps = 1;
  return run(job).weights;
}

Job poisoned_job(const TemporaryFolder& folder, const std::vector<int>& tokens, const std::string& name) {
  Job job = reference_job(name);
  Reporter reporter;
  const ModelInputs inputs(job, {}, reporter);
  const std::optional<InitialWeights> weights = inputs.open_weights(reporter);
  write_model(folder.path(), {.config = inputs.model().config, .parameters = inputs.model().parameters()},
              [&](const Parameter& parameter, int64_t first, std::span<float> values) {
                weights.value().read(parameter, first, values);
                if (parameter.name == "model.embed_tokens.weight") values[9 * inputs.model().width] = NAN;
              });
  std::string rows;
  for (const int token : tokens) rows += fmt::format("{{\"input_ids\": [4, {}, 5, 6]}}\n", token);
  job.model.from = folder.path();
  job.data.train = folder.write("rows.jsonl", rows);
  job.train = {.epochs = 1, .global_batch = 1};
  job.optimizer.warmup_steps = 0;
  return job;
}

void expect_close(const Outcome& actual, const Outcome& expected) {
  expect_within(actual, expected, 1e-5, 1e-4, 1e-5);
}

void expect_bf16_close(const Outcome& actual, const Outcome& in_fp32, const Job& job) {
  double norm_error = 0;
  for (size_t i = 0; i < in_fp32.steps.size(); ++i) {
    const StepMetrics& step = in_fp32.steps[i];
    EXPECT_NEAR(actual.steps.at(i).loss, step.loss, 0.01 * step.loss) << "step " << i + 1;
    norm_error += std::abs(actual.steps.at(i).grad_norm / step.grad_norm - 1) /
                  static_cast<double>(in_fp32.steps.size());
  }
  EXPECT_LT(norm_error, 0.05);
  testing::Test::RecordProperty("norm_error", std::to_string(norm_error));
  const Weights initial = untrained(job);
  EXPECT_LT(distance(actual.weights, in_fp32.weights), 0.1 * distance(initial, in_fp32.weights));
}

void expect_fp8_close(const Outcome& actual, const Outcome& expected, const Job& job) {
  ASSERT_EQ(actual.steps.size(), expected.steps.size());
  for (size_t i = 0; i < expected.steps.size(); ++i) {
    EXPECT_NEAR(actual.steps[i].loss / expected.steps[i].loss, 1, 0.02) << "step " << i + 1;
    EXPECT_NEAR(actual.steps[i].grad_norm / expected.steps[i].grad_norm, 1, 0.1) << "step " << i + 1;
  }
  EXPECT_LT(distance(actual.weights, expected.weights), 0.5 * distance(untrained(job), expected.weights));
}

// A NaN may have any bits.
void expect_same_bits(const Outcome& actual, const Outcome& expected) {
  const auto comparable = [](Outcome outcome) {
    const auto replace = [](auto& value) { value = std::isnan(value) ? 12345 : value; };
    for (StepMetrics& step : outcome.steps) {
      replace(step.loss);
      replace(step.grad_norm);
      replace(step.routing.loss);
    }
    for (auto& [name, values] : outcome.weights) std::ranges::for_each(values, replace);
    return outcome;
  };
  expect_within(comparable(actual), comparable(expected), 0, 0, 0);
}

testing::AssertionResult same_state(const fs::path& a, const fs::path& b) {
  const Comparison result = compare_checkpoints(a, b);
  if (result.is_same()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << result.first << " and " << result.second << " differ in "
                                     << (result.tensors.empty() ? result.progress.front().name
                                                                : result.tensors.front().name + " " +
                                                                      result.tensors.front().kind);
}

}  // namespace strata
