#include "job/keys.h"

#include <cmath>
#include <random>

#include "job/scalars.h"
#include "job/settings_reader.h"
#include "tests/support.h"

namespace strata {
namespace {

using Pairs = std::initializer_list<std::pair<const char*, const char*>>;

void set(Job& job, const std::string& key, const std::string& text) {
  const Setting value{.kind = Setting::Kind::scalar, .text = text, .name = key, .origin = "job.yaml:7"};
  apply_settings({.kind = Setting::Kind::map, .items = {value}}, {}, job);
}

Job complete_job() {
  Job job{.output = "/runs/a"};
  job.model.from = "owner/name";
  job.data.train = "/data/train.txt";
  job.train.steps = 10;
  return job;
}

TEST(Scalars, ReadWholeNumbersExactly) {
  EXPECT_EQ(parse_whole("1e9"), 1'000'000'000);
  EXPECT_EQ(parse_whole("2.5E3"), 2500);
  EXPECT_EQ(parse_whole("+1_000"), 1000);
  EXPECT_EQ(parse_whole("010"), 10);
  EXPECT_EQ(parse_whole("9223372036854775807"), INT64_MAX);
  for (const char* text :
       {"", "1.5", "1e-1", "9223372036854775808", "1e19", "1,000", "10k", "0x10", "_1", "+-1", "nan"}) {
    EXPECT_FALSE(parse_whole(text)) << text;
  }
}

TEST(Scalars, ReadUnits) {
  EXPECT_EQ(parse_bytes("4GiB"), 4'294'967'296);
  EXPECT_EQ(parse_bytes("500MB"), 500'000'000);
  EXPECT_EQ(parse_bytes("1.5 kib"), 1536);
  EXPECT_EQ(parse_bytes("1e9"), 1'000'000'000);
  for (const char* text : {"4G", "GiB", "-1GiB", "-1", "1e30TB", "4GiB/s", "1,5GiB"}) {
    EXPECT_FALSE(parse_bytes(text)) << text;
  }
  EXPECT_EQ(parse_seconds("90s"), 90);
  EXPECT_EQ(parse_seconds("1.5h"), 5400);
  EXPECT_EQ(parse_seconds("30m"), 1800);
  EXPECT_FALSE(parse_seconds("30"));
}

TEST(Scalars, PrintWithoutLoss) {
  EXPECT_EQ(print_real(1e-5), "1.0e-05");
  EXPECT_EQ(print_real(3), "3.0");
  EXPECT_EQ(print_bytes(int64_t{3} << 30), "3GiB");
  std::mt19937_64 random(1);
  for (int i = 0; i < 2000; ++i) {
    const auto bytes = static_cast<int64_t>(random() >> 1) >> (i % 60) << (i % 60) >> (i % 7 * 8);
    EXPECT_EQ(parse_bytes(print_bytes(bytes)), bytes);
    const double real = std::ldexp(static_cast<double>(random()), i % 400 - 200);
    EXPECT_EQ(parse_real(print_real(real)), real);
  }
}

TEST(JobKeys, EveryKeyTakesAutoAndItsOwnDefault) {
  for (const JobKey& key : job_keys()) {
    Job job;
    key.assign(Setting::bare("auto"), {}, job);
    key.assign(key.default_value(), {}, job);
    EXPECT_EQ(to_yaml(job), to_yaml(Job{})) << key.name;
    EXPECT_FALSE(key.meaning.empty()) << key.name;
  }
}

TEST(JobKeys, EveryKeyRefusesAListOfThree) {
  Setting value = from_json(Json::Array{1, 2, Json::Array{3, 4}});
  value.origin = "job.yaml:7";
  for (const JobKey& key : job_keys()) {
    Job job;
    EXPECT_TRUE(refused([&] { key.assign(value, {}, job); }, {"job.yaml:7: ", key.name})) << key.name;
  }
}

TEST(JobKeys, RefuseValuesOutOfRange) {
  for (const auto& pair : Pairs{{"seed", "-1"},
                                {"threads", "0"},
                                {"device", "tpu"},
                                {"train.steps", "0"},
                                {"train.steps", "2.5"},
                                {"train.epochs", "0"},
                                {"train.global_batch", "1e12"},
                                {"train.precision", "fp16"},
                                {"optimizer.lr", "-1e-4"},
                                {"optimizer.lr", "inf"},
                                {"optimizer.lr", "1e999"},
                                {"optimizer.lr", "0,001"},
                                {"optimizer.eps", "0"},
                                {"optimizer.eps", "1e-50"},
                                {"optimizer.betas", "0.9"},
                                {"data.shuffle", "maybe"},
                                {"data.sequence_length", "1"},
                                {"memory.host", "4G"},
                                {"memory.host", "0"},
                                {"output", ""}}) {
    Job job;
    EXPECT_TRUE(refused([&] { set(job, pair.first, pair.second); },
                        {"job.yaml:7: ", pair.first, pair.second, "takes"}));
  }
}

TEST(JobKeys, IntervalsAreStepsOrTimes) {
  for (const auto& [text, steps, seconds] :
       std::vector<std::tuple<const char*, int64_t, double>>{{"100", 100, 0},
                                                             {"1e3", 1000, 0},
                                                             {"90s", 0, 90},
                                                             {"1.5h", 0, 5400},
                                                             {"0", 0, 0},
                                                             {"0s", 0, 0},
                                                             {"never", 0, 0}}) {
    Job job;
    set(job, "checkpoint.every", text);
    EXPECT_EQ(std::pair(job.checkpoint.every.progress, job.checkpoint.every.seconds),
              std::pair(RunPoint(steps), seconds))
        << text;
  }
  for (const char* text : {"-1", "2.5", "-3m", "often", "true"}) {
    Job job;
    EXPECT_TRUE(refused([&] { set(job, "checkpoint.every", text); }, {text, "30m"}));
  }
}

TEST(JobKeys, FeaturesCanBeTurnedOff) {
  for (const auto& [key, text] : Pairs{{"train.time_limit", "off"},
                                       {"recovery.spike_factor", "false"},
                                       {"optimizer.state", "fp32"},
                                       {"checkpoint.keep", "3"},
                                       {"train.stop_after", "0"},
                                       {"model.lora", "false"},
                                       {"model.lora.rank", "0"},
                                       {"parallel", "auto"},
                                       {"parallel", "none"},
                                       {"offload", "none"}}) {
    Job job;
    set(job, key, text);
    EXPECT_EQ(to_yaml(job), to_yaml(Job{})) << key;
  }
}

TEST(JobKeys, UnknownKeysGetTheLikelyIntent) {
  for (const auto& pair : Pairs{{"optimizer.lrr", "mean optimizer.lr?"},
                                {"optimiser.lr", "mean optimizer.lr?"},
                                {"lr", "mean optimizer.lr?"},
                                {"train.lr", "mean optimizer.lr?"},
                                {"optimizer.learning_rate", "mean optimizer.lr?"},
                                {"train.sequence_lenght", "mean data.sequence_length?"},
                                {"train.seed", "mean seed?"},
                                {"Output", "mean output?"},
                                {"optimiser", "mean optimizer?"},
                                {"train.global-batch", "mean train.global_batch?"},
                                {"train.schedule", "optimizer.schedule or parallel.schedule"},
                                {"export.zzz", "takes at_end, dtype or merge"}}) {
    Job job;
    EXPECT_TRUE(refused([&] { set(job, pair.first, "1"); }, {"job.yaml:7: ", pair.first, pair.second}));
  }
}

TEST(Validate, AsksOnlyForWhatTheUseNeeds) {
  Job job;
  EXPECT_TRUE(refused([&] { validate(job, JobUse::show_data); }, {"model.from or model.config is missing"}));
  job.model.from = "owner/name";
  EXPECT_TRUE(refused([&] { validate(job, JobUse::show_data); }, {"data.train is missing"}));
  job.data.train = "train.txt";
  validate(job, JobUse::show_data);
  EXPECT_TRUE(refused([&] { validate(job, JobUse::evaluate); }, {"data.eval is missing"}));
  EXPECT_TRUE(refused([&] { validate(job, JobUse::train); }, {"train.steps, train.epochs or train.tokens"}));
  job.train.epochs = 0.5;
  EXPECT_TRUE(refused([&] { validate(job, JobUse::train); }, {"output is missing"}));
  job.output = "run";
  validate(job, JobUse::train);
}

TEST(Validate, ChecksJobsMadeInCode) {
  const std::pair<void (*)(Job&), const char*> faults[] = {
      {[](Job& job) { job.train.global_batch = 0; }, "train.global_batch"},
      {[](Job& job) { job.optimizer.lr = std::nan(""); }, "optimizer.lr"},
      {[](Job& job) { job.optimizer.betas[1] = 1; }, "optimizer.betas"},
      {[](Job& job) { job.train.precision = DType::f16; }, "train.precision"},
      {[](Job& job) { job.train.tokens = 5; }, "train.tokens contradicts train.steps"},
      {[](Job& job) { job.model.config_path = "config.json"; }, "model.config contradicts model.from"},
      {[](Job& job) { job.train = {.steps = 1, .global_batch = 32, .micro_batch = 33}; },
       "train.micro_batch is 33"},
      {[](Job& job) { job.optimizer = {.lr = 0.5, .min_lr = 1}; }, "optimizer.min_lr is 1"},
      {[](Job& job) { job.optimizer.decay_steps = 5; }, "only the wsd schedule"},
      {[](Job& job) { job.train.eval_every = 5; }, "Set data.eval"},
  };
  validate(complete_job(), JobUse::train);
  for (const auto& [spoil, message] : faults) {
    Job job = complete_job();
    spoil(job);
    EXPECT_TRUE(refused([&] { validate(job, JobUse::train); }, {message}));
  }
}

}  // namespace
}  // namespace strata
