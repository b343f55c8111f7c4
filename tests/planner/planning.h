#pragma once

// A job and a cluster, each from its text.

#include <fmt/format.h>

#include "engine/optimizers/optimizer.h"
#include "engine/setup/tuning.h"
#include "job/settings_reader.h"
#include "job/yaml.h"
#include "models/build_model.h"
#include "planner/cluster/cluster_file.h"
#include "planner/problem.h"
#include "planner/search/search.h"
#include "tests/support.h"

namespace strata::planner {

constexpr std::string_view kResident =
    "offload.parameters: device, offload.gradients: device, offload.optimizer: device, offload.activations: "
    "device";

// A Llama of width 1,024 on sequences of 512 tokens in bf16, and `keys` over that.
inline Job job_with(std::string_view keys) {
  Job job;
  for (const std::string& text : {std::string("{model.config: {model_type: llama, vocab_size: 4096, "
                                              "hidden_size: 1024, intermediate_size: 4096, "
                                              "num_hidden_layers: 4, num_attention_heads: 8, "
                                              "num_key_value_heads: 4}, data.sequence_length: 512, "
                                              "train.global_batch: 8, train.precision: bf16}"),
                                  fmt::format("{{{}}}", kResident), fmt::format("{{{}}}", keys)})
    apply_settings(parse_yaml(text, "job"), {}, job);
  return job;
}

// The keys that give each of that model's blocks so many experts. More keys must follow.
inline std::string small_mixture(int experts = 16) {
  return fmt::format(
      "model.config.model_type: qwen3_moe, model.config.head_dim: 128, model.config.num_experts: {}, "
      "model.config.num_experts_per_tok: 2, model.config.moe_intermediate_size: 512, ",
      experts);
}

struct Planning {
  Planning(std::string_view cluster_text, std::string_view keys)
      : job(job_with(keys)),
        cluster(with_budgets(parse_cluster(cluster_text, "cluster"), job.memory)),
        model(apply_tuning(job, nullptr, build_model(job.model.config, "job", ConfigOrigin::file, reporter))),
        problem({job, model, make_optimizer(job.optimizer)->state()}, cluster) {}

  Findings find(double effort = 1) const { return search(problem, {.threads = 2, .effort = effort}); }

  // Of a job that gives its layout.
  Outcome given() const { return search(problem, {.effort = 0.01, .must_fit = false}).plans.at(0); }

  Reporter reporter;
  Job job;
  Cluster cluster;
  Model model;
  Problem problem;
};

}  // namespace strata::planner
