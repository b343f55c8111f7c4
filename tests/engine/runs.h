#pragma once

// Whole training runs of the tiny models in tests/references.

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "engine/commands.h"
#include "engine/setup/prepared_job.h"
#include "models/files/weight_files.h"
#include "tests/support.h"

namespace strata {

const std::vector<std::string> kBackEnds = {
    "Cpu",
    "Gpu",
#ifdef STRATA_HAS_EMULATOR
    "Emulated",
#endif
};

// The folders of tests/references whose families have more than Llama's blocks.
const std::vector<std::string> kNewerFamilies = {
    "qwen3_5",   "gemma2",      "gemma3",      "gemma4",        "gemma4_k_eq_v", "ministral3",
    "phi3",      "lfm2",        "olmo2",       "olmo3",         "granite",       "smollm3",
    "qwen3_moe", "qwen2_moe",   "qwen3_5_moe", "qwen3_next",    "mixtral",       "olmoe",
    "gpt_oss",   "deepseek_v3", "glm4_moe",    "glm4_moe_lite", "gemma4_moe"};

// The last of those, which have experts.
const std::vector<std::string> kMixtureFamilies(std::ranges::find(kNewerFamilies, "qwen3_moe"),
                                                kNewerFamilies.end());

using Weights = std::map<std::string, std::vector<float>>;

// Every tensor of a folder's safetensors files, as it is stored.
Weights read_weights(const std::filesystem::path& folder);
Weights read_weights(const std::vector<WeightFile>& files);

struct Outcome : Observer {
  void fact(std::string_view topic, std::string_view text) override { facts[std::string(topic)] = text; }
  void notice(std::string_view text) override { notices.emplace_back(text); }
  void failure(std::string_view text) override { ADD_FAILURE() << text; }
  void step_finished(const StepMetrics& metrics) override { steps.push_back(metrics); }
  void evaluated(int64_t step, const Evaluation& evaluation) override { evaluations[step] = evaluation; }

  std::map<std::string, std::string> facts;
  std::vector<std::string> notices;
  std::vector<StepMetrics> steps;
  std::map<int64_t, Evaluation> evaluations;
  Weights weights;  // as exported
};

// The steps of a reference's expected.json.
Outcome steps_in(const Json& expected);

// The job that transformers and torch.optim.AdamW ran for tests/references/NAME, on the CPU.
Job reference_job(const std::string& name);

// `keys` is YAML without its outer braces.
Job with(Job job, const std::string& keys);

// Four steps in FP8 of two blocks from random weights, whose sizes FP8 takes on two tensor-parallel ranks
// too. `config` has further keys of the model.
Job fp8_job(const std::string& config = "model_type: qwen2");

// A job as one process sets it up before its first step.
struct LoneJob {
  Job job;
  Purpose purpose = Purpose::train;
  Environment environment;
  Outcome reporter;
  Ranks ranks{nullptr, reporter};
  ModelInputs inputs{job, environment, reporter};
  PreparedJob prepared{job, purpose, inputs, environment, ranks};
};

// Trains in a folder of its own, on `device` if one is given.
Outcome run(Job job, Device* device = nullptr);

// The same, with the hooks of `environment`.
Outcome run_in(Environment environment, Job job);

// The weights that the job starts from, as it exports them.
Weights untrained(Job job);

// A job of one row for each token, and a step for each row. Its model, which is put in `folder`, is untied
// and has NaN in the embedding of token 9, so it fails on exactly the rows with a 9.
Job poisoned_job(const TemporaryFolder& folder, const std::vector<int>& tokens,
                 const std::string& name = "llama2");

// Both losses within 1e-5 relative, gradient norm within 1e-4, and weights within 1e-5, which is a thousandth
// of what ten steps move them by.
void expect_close(const Outcome& actual, const Outcome& expected);

// Bounds: 1% in each loss, 5% in the gradient norm on average, and weights that end within a tenth of the
// distance they travelled. These models' sharp attention makes a single step's norm too sensitive to bound:
// PyTorch's own bf16 misses one by 10% (bf16_error in expected.json). `job` gives the initial weights.
void expect_bf16_close(const Outcome& actual, const Outcome& in_fp32, const Job& job);

// FP8 keeps 3 or 4 bits of each operand. Bounds: 2% in each loss, 10% in each gradient norm, and weights that
// end within half of the distance they travelled.
void expect_fp8_close(const Outcome& actual, const Outcome& expected, const Job& job);

void expect_same_bits(const Outcome& actual, const Outcome& expected);

// Each is a checkpoint, or a run folder for its newest.
testing::AssertionResult same_state(const fs::path& a, const fs::path& b);

}  // namespace strata
