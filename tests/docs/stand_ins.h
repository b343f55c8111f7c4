#pragma once

// All that differs between what the manual shows and what its test runs. Patterns are regular expressions.

#include <string_view>
#include <utility>

namespace strata::docs {

struct Replacement {
  const char* pattern;
  const char* by;
};

// Applied to commands and to YAML.
constexpr Replacement kPathStandIns[] = {
    // An absolute path leads into the test's folder.
    {R"(([ =\[,'"])/(?!dev/null)(?=\w))", "$1./"},
    // Programs come from this build.
    {R"(\bbuild/(release/bin/)?(?=strata))", ""},
    // A build may lack Arrow.
    {R"(\.parquet\b)", ".txt"},
};

// Applied to each command, in this order. An override that is added hides no mistake in the value that it
// replaces, since that is read first.
constexpr Replacement kCommandStandIns[] = {
    // Three steps, with a stop after the second.
    {R"((strata\S* (train|launch)|sbatch) [^>|]*)", "$& train.steps=3 "},
    {R"(train\.stop_after=\d+)", "$& train.stop_after=2"},
    // Large jobs get a small batch, and those from random weights a small shape.
    {R"(configs/(one-gpu-\w+|pretrain-\w+)\.yaml)", "$& train.global_batch=2 data.sequence_length=128"},
    {R"(configs/pretrain-slurm\.yaml)", "$& model.config.hidden_size=64 model.config.num_hidden_layers=1"},
    {R"(configs/pretrain-moe\.yaml)",
     "$& model.config.hidden_size=16 model.config.num_hidden_layers=1 model.config.vocab_size=300 "
     "model.config.moe_intermediate_size=8 model.config.head_dim=8"},
    {R"(configs/pretrain\.yaml)", "$& data.sequence_length=64 model.config.hidden_size=16"},
    // The planner searches fewer layouts.
    {R"(benchmarks/plans/8b\.yaml)",
     "$& parallel.data=4 parallel.tensor=1 parallel.pipeline=1 parallel.zero=3"},
    // Ranks are slow when they share cores.
    {R"(-np \d+(?=.* strata profile))", "-np 2"},
    {R"((-np?) ([5-9]|\d\d+)\b)", "$1 4"},
    // The batch script runs at once, with the `srun` below.
    {"^sbatch( --wait)?", "SLURM_JOB_ID=1 SLURM_CPUS_PER_TASK=1 bash"},
};

struct HubModel {
  const char* id;
  const char* model_type;
  bool has_chat_template;
  const char* more_keys = "";
};

// Each is a tiny model of its family in an offline cache. Any other id is not found.
constexpr HubModel kHubModels[] = {
    {"openai-community/gpt2", "gpt2", false},
    {"HuggingFaceTB/SmolLM2-135M-Instruct", "llama", true},
    {"meta-llama/Llama-3.1-70B", "llama", false},
    {"Qwen/Qwen3-8B", "qwen3", true},
    {"Qwen/Qwen3-32B", "qwen3", true},
    {"Qwen/Qwen3-30B-A3B", "qwen3_moe", true,
     ", num_experts: 4, num_experts_per_tok: 2, moe_intermediate_size: 8"},
    {"Qwen/Qwen3-235B-A22B", "qwen3_moe", true,
     ", num_experts: 4, num_experts_per_tok: 2, moe_intermediate_size: 8"},
    {"openai/gpt-oss-20b", "gpt_oss", true, ", num_local_experts: 4, num_experts_per_tok: 2"},
    {"Qwen/Qwen3.5-4B", "qwen3_5_text", true, ", linear_key_head_dim: 4, linear_value_head_dim: 4"},
    {"google/gemma-4-E2B-it", "gemma4_text", true,
     ", global_head_dim: 8, hidden_size_per_layer_input: 4, vocab_size_per_layer_input: 300"},
};

// The `job.yaml` of a page until it shows a whole job, and what a part of a job is laid over.
constexpr std::string_view kSmallJob = R"(output: runs/demo
model:
  config: {model_type: llama, hidden_size: 16, intermediate_size: 16, num_hidden_layers: 32, num_attention_heads: 2}
  tokenizer: bytes
data: {train: my-text.txt, sequence_length: 64}
train: {steps: 3, global_batch: 8}
)";

// What the reader is taken to have, and the file of the repository that stands for it.
constexpr std::pair<const char*, const char*> kCopiedFiles[] = {
    {"my-text.txt", "configs/text/train.txt"},
    {"web/part.txt", "configs/text/train.txt"},
    {"held-out.txt", "configs/text/held-out.txt"},
    {"chat.jsonl", "configs/chat/train.jsonl"},
    {"slurm.sh", "examples/slurm.sh"},
    {"examples/slurm.sh", "examples/slurm.sh"},
    {"benchmarks/plans/8b.yaml", "benchmarks/plans/8b.yaml"},
};

constexpr std::pair<const char*, const char*> kWrittenFiles[] = {
    {"corpus/part.jsonl", R"({"text": "The ferry leaves at dawn."})"},
    {"held-out.jsonl", R"({"text": "It is back by noon."})"},
    {"answers.csv", "question,answer\nWhen?,At dawn.\nWhere?,North pier.\n"},
    {"hosts", "localhost slots=4\n"},
    {"bin/srun", "#!/bin/bash\nwhile [[ $1 == -* ]]; do shift; done\nexec mpirun -np 2 \"$@\"\n"},
};

// A command is run if it starts like this, after any variables.
constexpr const char* kRunPrograms = R"(^(strata[\w-]*|mpirun|sbatch|touch|mkdir|export)( |$))";

// These are not run, but must exist and know the flags shown.
constexpr const char* kScripts = R"(^(scripts|benchmarks|\.ci)/)";

// Nor are these, which may have only the flags listed. scripts/check-package builds and installs with them.
constexpr std::pair<const char*, const char*> kOtherPrograms[] = {
    {"apt", "-y"},
    {"apt-get", "-y"},
    {"cd", ""},
    {"cmake", "-S -B -G --build --install --prefix --parallel --preset --target -DCMAKE_PREFIX_PATH"},
    {"cp", "-r"},
    {"cpack", "--config -B"},
    {"ctest", "--test-dir -R"},
    {"gpu-check/run", ""},
    {"pip", "-r"},
    {"tar", ""},
    {"tensorboard", "--logdir"},
};

// Blocks that are not run: output and diagrams, which may hold no command or job, and excerpts of programs.
constexpr const char* kTextLanguages = "^(|text)$";
constexpr const char* kSourceLanguages = "^(cpp|cmake|python)$";

}  // namespace strata::docs
