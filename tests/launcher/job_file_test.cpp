#include "launcher/job_file.h"

#include <fmt/core.h>

#include <random>

#include "core/error.h"
#include "data/text.h"
#include "job/yaml.h"
#include "tests/support.h"

namespace strata {
namespace {

// Every key, with a value other than its default wherever the feature exists.
constexpr std::string_view kFullJob = R"(# é 🙂
output: runs/a
seed: 7
device: cuda-emulated
threads: 3
deterministic: yes

model:
  config: {model_type: llama, rms_norm_eps: 1e-5, rope_theta: 10000.0, vocab_size: 1e3, name: "12 🙂", bias: false,
           rope_scaling: {factor: 8}, window: null, eos: [1, 2]}
  tokenizer: bytes
  freeze: []
  lora: {}
data:
  train: [{path: train.jsonl, weight: 2}]
  eval: "valid/*.txt"
  sequence_length: 64
  shuffle: false
  packing: off
train: {tokens: 1e9, global_batch: 12, micro_batch: 4, precision: bf16, eval_every: 5, stop_after: 0, time_limit: 0}
optimizer:
  lr: 1e-3
  betas:
    - 0.8
    - 0.99
  eps: 1e-6
  weight_decay: 0.2
  clip_norm: 0
  schedule: wsd
  warmup_steps: 2
  decay_steps: 6
  min_lr: 1e-5
  state: fp32
parallel: {data: 1, tensor: 1, pipeline: 1, zero: 0, shard_group: auto, sequence: false, schedule: auto,
           virtual_stages: 1, wave: auto, stages: []}
offload: {parameters: device, gradients: auto, optimizer: device, activations: auto, recompute: full,
          nvme_paths: [], io: auto}
memory: {device: 4GiB, host: 500MB}
checkpoint: {every: 0, keep: 3, resume: auto, memory_every: 0, local_path: null, local_every: 0}
recovery: {timeout: auto, max_skipped_steps: 4}
export: {at_end: false, dtype: fp32}
)";

class JobFile : public testing::Test {
 protected:
  Job read(std::string_view text, const std::vector<std::string>& overrides = {}) const {
    return read_job(folder.write("job.yaml", text), overrides);
  }

  testing::AssertionResult refuses(std::string_view text, Phrases parts) const {
    return refused([&] { read(text); }, parts) << " for: " << text.substr(0, 200);
  }

  TemporaryFolder folder;
};

TEST_F(JobFile, EachKeyReachesItsMember) {
  const Job job = read(kFullJob);
  validate(job, JobUse::train);
  EXPECT_EQ(job.output, folder.path() / "runs/a");
  EXPECT_EQ(std::tuple(job.seed, job.device, job.threads, job.deterministic),
            std::tuple(7, DeviceChoice::cuda_emulated, 3, true));
  EXPECT_EQ(
      job.model.config.dump(),
      R"({"model_type":"llama","rms_norm_eps":1e-05,"rope_theta":10000.0,"vocab_size":1000,"name":"12 🙂",)"
      R"("bias":false,"rope_scaling":{"factor":8},"window":null,"eos":[1,2]})");
  EXPECT_EQ(job.model.tokenizer, "bytes");
  EXPECT_EQ(job.data.train, folder.path() / "train.jsonl");
  EXPECT_EQ(job.data.eval, folder.path() / "valid/*.txt");
  EXPECT_EQ(std::tuple(job.data.sequence_length, job.data.shuffle, job.data.packing),
            std::tuple(64, false, false));
  const Job::Train& train = job.train;
  EXPECT_EQ(
      std::tuple(train.tokens, train.global_batch, train.micro_batch, train.precision, train.eval_every),
      std::tuple(1'000'000'000, 12, 4, DType::bf16, 5));
  const Job::Optimizer& adam = job.optimizer;
  EXPECT_EQ((std::vector{adam.lr.value(), adam.betas[0], adam.betas[1], adam.eps, adam.weight_decay,
                         adam.clip_norm, adam.min_lr}),
            (std::vector{1e-3, 0.8, 0.99, 1e-6, 0.2, 0.0, 1e-5}));
  EXPECT_EQ(std::tuple(adam.schedule, adam.warmup_steps, adam.decay_steps),
            std::tuple(RateSchedule::wsd, 2, 6));
  EXPECT_EQ(
      std::tuple(job.offload.recompute, job.memory.device, job.memory.host, job.recovery.max_skipped_steps),
      std::tuple(Recompute::full, 4'294'967'296, 500'000'000, 4));
  EXPECT_EQ(std::tuple(job.export_.at_end, job.export_.dtype), std::tuple(false, DType::f32));
  EXPECT_EQ(job.locate("data.sequence_length"),
            (folder.path() / "job.yaml:17: data.sequence_length").string());
}

TEST_F(JobFile, WrittenJobReadsBackFromAnotherFolder) {
  Job job = read(kFullJob);
  job.output = folder.path() / "a: #b \"c\" \\ \n\x1b é";
  job.model.config.set("null", "true");
  const Job again = read_job(folder.write("elsewhere/job.yaml", to_yaml(job)));
  EXPECT_EQ(again.output, job.output);
  EXPECT_EQ(again.model.config.dump(), job.model.config.dump());
  EXPECT_EQ(to_yaml(again), to_yaml(job));
}

TEST_F(JobFile, EditorsDoNotChangeTheMeaning) {
  const std::string text(kFullJob);
  const std::string expected = to_yaml(read(text));
  for (const std::string& variant :
       {"\xef\xbb\xbf" + text, replace_all(text, "\n", "\r\n"), replace_all(text, "\n", "\r"),
        replace_all(text, "\n", " \n\t\n"), "%YAML 1.2\n---\n" + text + "...\n", text + "---\n",
        text.substr(0, text.size() - 1), replace_all(text, "seed: ", "seed:\t")}) {
    EXPECT_EQ(to_yaml(read(variant)), expected);
  }
  for (const bool is_big_endian : {false, true})
    EXPECT_EQ(read(to_utf16(u"output: /é🙂\r\n", is_big_endian)).output, "/é🙂");
}

TEST_F(JobFile, TakesJsonAliasesDottedKeysAndEmptySections) {
  EXPECT_EQ(read("{\n\t\"optimizer\": {\"lr\": 0.5}\n}").optimizer.lr, 0.5);
  EXPECT_EQ(read("optimizer:\n  lr: &rate 0.5\n  min_lr: *rate\n").optimizer.min_lr, 0.5);
  EXPECT_EQ(read("optimizer.lr: 0.5\nparallel:\noffload: {}\ncheckpoint:\n  # every: 5\n").optimizer.lr, 0.5);
}

TEST_F(JobFile, BadKeysNameTheLineAndTheIntent) {
  EXPECT_TRUE(refuses("seed: 1\r\n\r\noptimizer:\r\n  weight_decy: 0\r\n",
                      {"job.yaml:4: ", "optimizer.weight_decay?"}));
  EXPECT_TRUE(refuses("train:\n  steps: 1\n  lr: 0.1\n", {"job.yaml:3: ", "optimizer.lr?"}));
  EXPECT_TRUE(refuses("train:\nsteps: 1\n", {"job.yaml:2: ", "train.steps?"}));
  EXPECT_TRUE(
      refuses("train:\n  steps: 1\n  steps: 2\n", {"job.yaml:3: train.steps is repeated", "job.yaml:2."}));
  EXPECT_TRUE(refuses("train: {steps: 1}\ntrain: {epochs: 2}\n", {"job.yaml:2: train is repeated"}));
  EXPECT_TRUE(refuses("train: {steps: 1}\ntrain.steps: 2\n", {"job.yaml:2: train.steps is repeated"}));
  EXPECT_TRUE(refuses("model:\n  config:\n    a: 1\n    a: 2\n", {"job.yaml:4: 'a' is repeated"}));
  EXPECT_TRUE(refuses("train:\n  steps: many\n", {"job.yaml:2: train.steps is 'many'", "whole number"}));
  EXPECT_TRUE(
      refuses("optimizer:\n  clip_norm:\n\n\nseed: 1\n", {"job.yaml:2: optimizer.clip_norm is empty"}));
  EXPECT_TRUE(refuses("model: gpt2\n", {"job.yaml:1: ", "model.from?"}));
  EXPECT_TRUE(refuses("model:\n  lora: {r: 16}\n", {"job.yaml:2: 'r'", "model.lora", "rank?"}));
  EXPECT_TRUE(refuses("data:\n  train: [{path: a, weight: 1}, {path: b, weight: -1}]\n",
                      {"job.yaml:2: data.train[1].weight"}));
  EXPECT_TRUE(refuses("data:\n  train: [{path: a, wieght: 1}]\n", {"job.yaml:2: data.train", "wieght"}));
  EXPECT_TRUE(refused([&] { validate(read("train:\n  steps: 1\n  epochs: 1\n"), JobUse::train); },
                      {"job.yaml:3: train.epochs contradicts", "job.yaml:2: train.steps"}));
}

TEST_F(JobFile, BadSyntaxNamesTheLine) {
  EXPECT_TRUE(refuses("train:\n\tsteps: 1\n", {"job.yaml:2: ", "tab"}));
  EXPECT_TRUE(refuses("train:\n\u00a0\u00a0steps: 1\n", {"job.yaml:2: ", "U+00A0"}));
  EXPECT_TRUE(refuses("seed: 1\n\004output: a\n", {"job.yaml:2: ", "control character"}));
  EXPECT_TRUE(refuses("seed: 1\noutput: \"a\nthreads: 2\n", {"job.yaml:2: ", "quote is not closed"}));
  EXPECT_TRUE(refuses("seed: 1\noptimizer.betas: [0.9, 0.95\n", {"job.yaml:2: ", "[ is not closed"}));
  EXPECT_TRUE(refuses("train:\n  steps: 1\n    global_batch: 2\n", {"job.yaml:3: ", "indentation"}));
  EXPECT_TRUE(refuses("data:\n  train: *.txt\n", {"job.yaml:2: ", "glob in quotes"}));
  EXPECT_TRUE(refuses("seed: 1\n---\nseed: 2\n", {"job.yaml:3: ", "second YAML document"}));
  EXPECT_TRUE(refuses("output: !include other.yaml\n", {"job.yaml:1: ", "!include"}));
  EXPECT_TRUE(refuses("train: &a {}\nexport:\n  <<: *a\n", {"job.yaml:3: ", "merge key"}));
  EXPECT_TRUE(refuses("train: &a {steps: *a}\n", {"job.yaml:1: ", "itself"}));
  EXPECT_TRUE(refuses("- seed\n", {"job.yaml:1: ", "expected job keys"}));
  EXPECT_TRUE(refuses("```yaml\nseed: 1\n```\n", {"job.yaml:1: not valid YAML at '```yaml'"}));
  EXPECT_TRUE(refuses(",\n", {"job.yaml:1: ", "not valid YAML"}));
}

TEST_F(JobFile, RefusesInputPastTheLimits) {
  EXPECT_TRUE(refuses(std::string(kMaxYamlBytes + 1, '#'), {"limit", "1.00 MiB"}));
  EXPECT_TRUE(refuses("seed: " + std::string(10'000, '['), {"nested more than 32"}));
  std::string wide = "a0: &a0 [x, x]\n", deep = "a0: &a0 [x]\n";
  for (int i = 1; i < 64; ++i) {
    wide += fmt::format("a{0}: &a{0} [*a{1}, *a{1}, *a{1}]\n", i, i - 1);
    deep += fmt::format("a{0}: &a{0} [*a{1}]\n", i, i - 1);
  }
  EXPECT_TRUE(refuses(wide, {"aliases expanded", "50000"}));
  EXPECT_TRUE(refuses(deep, {"nested more than 32"}));
}

TEST_F(JobFile, DamagedFilesAreReadOrRefusedByName) {
  constexpr std::string_view kMarks = "[]{}:,-?&*!|>'\"#%\n\t 0e.\\\xff";
  std::mt19937 random(3);
  int refusals = 0;
  for (int trial = 0; trial < 300; ++trial) {
    std::string text(kFullJob);
    text.replace(random() % text.size(), random() % 3, 1, kMarks[random() % kMarks.size()]);
    try {
      read(text);
    } catch (const InputError& error) {
      ++refusals;
      EXPECT_TRUE(mentions(error.what(), {"job.yaml:"}));
    }
  }
  EXPECT_GT(refusals, 150);
}

TEST_F(JobFile, OverridesWinInOrder) {
  const Job job =
      read(kFullJob, {"optimizer.lr=0.1", "optimizer.lr=0.2", "optimizer.betas=[0.5, 0.6]",
                      "train={global_batch: 6}", "threads=auto", "data.eval=null", "data.train=*.txt",
                      "output=a: #b=c", "model.config.rope_scaling.factor=2.5", "train.steps=3"});
  EXPECT_EQ(
      std::tuple(job.optimizer.lr, job.optimizer.betas[1], job.train.global_batch, job.train.micro_batch),
      std::tuple(0.2, 0.6, 6, 4));
  EXPECT_FALSE(job.threads);
  EXPECT_EQ(job.data.eval, "");
  EXPECT_EQ(job.data.train, "*.txt");
  EXPECT_EQ(job.output, "a: #b=c");
  EXPECT_TRUE(mentions(job.model.config.dump(), {R"("rope_scaling":{"factor":2.5})", R"("name":"12 🙂")"}));
  EXPECT_EQ(job.locate("train.steps"), "command line: train.steps");
}

TEST_F(JobFile, AnOverrideReplacesItsAlternatives) {
  const Job job = read(kFullJob, {"train.steps=3", "model.from=owner/name"});
  EXPECT_EQ(job.train.steps, 3);
  EXPECT_FALSE(job.train.tokens);
  EXPECT_TRUE(job.model.config.is_null());
}

TEST_F(JobFile, BadOverridesAreNamed) {
  EXPECT_TRUE(refused([&] { read("", {"optimizer.lr"}); }, {"command line", "KEY=VALUE"}));
  EXPECT_TRUE(refused([&] { read("", {"lr=1"}); }, {"command line", "optimizer.lr?"}));
  EXPECT_TRUE(refused([&] { read("", {"optimizer.lr=1e-4 # c"}); }, {"command line: optimizer.lr"}));
  EXPECT_TRUE(refused([&] { read("", {"model.lora.dropout=0.1"}); }, {"command line: model.lora.dropout"}));
  EXPECT_TRUE(refused([&] { read("", {"model.lora.targets=[]"}); }, {"model.lora.targets is empty"}));
  EXPECT_TRUE(refused([&] { read("", {"model.lora.alpha=0"}); }, {"model.lora.alpha is '0'"}));
  EXPECT_EQ(read("", {"model.lora.rank=8", "model.lora.alpha=4"}).model.lora.value().rank, 8);
  EXPECT_TRUE(refused([&] { read("model: {config: c.json}", {"model.config.a=1"}); }, {"inline"}));
}

TEST_F(JobFile, AHubIdIsNotAPath) {
  folder.write("local/model/config.json", "{}");
  EXPECT_EQ(read("model: {from: owner/name}").model.from, "owner/name");
  EXPECT_EQ(read("model: {from: gpt2, tokenizer: owner/name}").model.tokenizer, "owner/name");
  EXPECT_EQ(read("model: {from: local/model}").model.from, folder.path() / "local/model");
  EXPECT_EQ(read("model: {from: ./missing}").model.from, folder.path() / "missing");
  EXPECT_EQ(read("model: {tokenizer: tokenizer.json}").model.tokenizer, folder.path() / "tokenizer.json");
  EXPECT_EQ(read("", {"model.from=./missing"}).model.from, fs::current_path() / "missing");
  // Tests run in the source root, which has this folder.
  EXPECT_TRUE(refuses("model: {from: configs}", {"job.yaml:1: ", "working directory"}));
}

TEST_F(JobFile, PathsStartAtTheFileWhereverThatReallyIs) {
  folder.write("real/deep [1]/job.yaml", "output: ../out\ndata: {train: '*.txt', eval: 'a[2].txt'}");
  folder.write("real/deep [1]/a[2].txt", "");
  const Job job = read_job(folder.path() / "real/deep [1]/job.yaml");
  EXPECT_EQ(job.output, folder.path() / "real/out");
  EXPECT_EQ(job.data.train, folder.path() / "real/deep [[]1]/*.txt");
  EXPECT_EQ(job.data.eval, folder.path() / "real/deep [1]/a[2].txt");

  fs::create_directory_symlink(folder.path() / "real/deep [1]", folder.path() / "link");
  fs::create_directory(read_job(folder.path() / "link/job.yaml").output);
  EXPECT_TRUE(fs::exists(folder.path() / "real/out"));
}

}  // namespace
}  // namespace strata
