// `strata plan`, `strata profile`, and the planner's part in `strata train`.

#include "launcher/job_file.h"
#include "launcher/plan/plan_view.h"
#include "planner/cluster/cluster_file.h"
#include "tests/launcher/command_fixture.h"

namespace strata {
namespace {

class Planner : public Command {
 protected:
  // Runs a line as a user would, with `strata` on the path.
  Outcome shell(const std::string& line) const {
    const Words variables = {fmt::format("PATH={}:{}", STRATA_PROGRAMS, std::getenv("PATH")),
                             "OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
                             "OMPI_MCA_rmaps_base_oversubscribe=1", "OMPI_MCA_btl=self,vader"};
    return Process(command({"/bin/sh", "-c", line}, variables)).wait();
  }
};

constexpr std::string_view kUnequalRanks = R"(nodes:
  - host_memory: 4GiB
    gpu:
      - {threads: 1, fp32: 30MFLOPS, memory_bandwidth: 10GB/s}
      - {threads: 1, fp32: 10MFLOPS, memory_bandwidth: 10GB/s, memory: 64MiB}
)";

TEST_F(Planner, WritesAJobThatItsLaunchLineRuns) {
  folder.write("cluster.yaml", kUnequalRanks);
  const Json found = json({"plan", "job.yaml", "train.global_batch=4", "--cluster", "cluster.yaml", "--out",
                           "my plan.yaml", "--trace", "trace.json"});
  const Json& best = found.find("plans")->array()->front();
  EXPECT_TRUE(mentions(best.find("job")->dump(), {"\"batch_shares\":[3.0,1.0]"}));
  EXPECT_LT(*best.find("step_seconds")->real(), 0.6 * *found.find("best_even")->find("step_seconds")->real());
  EXPECT_TRUE(mentions(contents("trace.json"), {"rank 1 on CPU, simulated"}));

  ASSERT_TRUE(exits(shell(*found.find("launch")->string()), 0));
  succeed({"train", "job.yaml", "train.global_batch=4", "output=alone"});
  EXPECT_NEAR(column("run/metrics.jsonl", "loss").at(3), column("alone/metrics.jsonl", "loss").at(3), 1e-4);
}

TEST_F(Planner, NeedsOnlyAConfigAndSaysWhatIsShort) {
  folder.write(
      "model/config.json",
      R"({"model_type": "gpt2", "vocab_size": 50257, "n_embd": 8192, "n_layer": 4, "n_head": 64, "n_positions": 1024})");
  folder.write("bare.yaml",
               "model: {from: ./model}\ntrain: {global_batch: 2}\noffload: {parameters: device, gradients: "
               "device, optimizer: device}");
  folder.write("cluster.yaml", "nodes: [{gpu: L4}]");
  const Words words = {"plan", "bare.yaml", "--cluster", "cluster.yaml"};
  EXPECT_TRUE(refuses(words, {"does not fit", "L4", "device: 61.", "21.0 GiB", "offload.optimizer=auto"}));
  // 3.64 billion parameters take 18 bytes each, of which the two save 5.97 and 8.
  EXPECT_TRUE(refuses(words, {"optimizer.state=int8 saves 20.2 GiB", "optimizer.state=bf16 saves 27.1 GiB",
                              "model.lora=true model.quantize=nf4 saves 58."}));
  // LoRA's 3.22 billion frozen weights in the blocks go from 16 bits to 4.13.
  const Words lora = words + Words{"model.lora=true", "memory.device=3GiB"};
  EXPECT_TRUE(refuses(lora, {"model.quantize=nf4 saves 4.45 GiB"}));

  const Json found = json(words + Words{"parallel.data=1", "train.micro_batch=1", "offload.recompute=none",
                                        "offload.activations=device"});
  ASSERT_EQ(found.find("plans")->array()->size(), 1U);
  const Json& plan = found.find("plans")->array()->front();
  EXPECT_FALSE(*plan.find("fits")->boolean());
  EXPECT_GT(*plan.find("ranks")->array()->front().find("device_bytes")->integer(),
            int64_t{18} * 4 * 12 * 8192 * 8192);
}

TEST_F(Planner, RefusesBadRequests) {
  folder.write("cluster.yaml", kUnequalRanks);
  const Words plan = {"plan", "job.yaml", "--cluster", "cluster.yaml"};
  EXPECT_TRUE(refuses(plan + Words{"parallel.data=4"}, {"4 ranks", "2 cards"}));
  EXPECT_TRUE(refuses(plan + Words{"parallel.schedule=round-robin", "parallel.zero=3"},
                      {"keeps all state only once"}));
  EXPECT_TRUE(refuses(plan + Words{"device=cuda"}, {"the cluster has CPU ranks"}));
  EXPECT_TRUE(refuses(plan + Words{"--out", "./job.yaml"}, {"Choose another file"}));
  EXPECT_TRUE(refuses(plan + Words{"--trace", "nowhere/trace.json"}, {"a folder that exists"}));
  EXPECT_TRUE(refuses({"plan", "job.yaml", "--cluster", "missing.yaml"}, {"missing.yaml"}));
  EXPECT_TRUE(refuses({"profile", "seed=1"}, {"seed", "no bearing"}));
}

// On one process and on two, for a job that is too small to be searched and for one that is not, with memory
// to spare and without.
TEST_F(Planner, PlanAndTrainChooseTheSamePlan) {
  const std::string large =
      "data.sequence_length=256 train.global_batch=8 model.config.hidden_size=256 "
      "model.config.intermediate_size=1024 "
      "model.config.num_hidden_layers=4 model.config.max_position_embeddings=256 train.precision=fp32 ";
  const std::string two = "mpirun --bind-to none -np 2 ";
  const std::tuple<std::string, std::string, bool> cases[] = {{"", "", false},
                                                              {two, "train.global_batch=4 ", false},
                                                              {"", large, false},
                                                              {"", large + "memory.device=40MiB ", true},
                                                              {two, large, true}};
  for (const auto& [start, keys, is_searched] : cases) {
    SCOPED_TRACE(start + keys);
    fs::remove_all(at("run"));
    const Outcome planned = shell(fmt::format("{}strata plan job.yaml train.steps=1 --json {}", start, keys));
    const Outcome trained = shell(fmt::format("{}strata train job.yaml train.steps=1 {}", start, keys));
    ASSERT_EQ(planned.status + trained.status, 0) << planned.err << trained.err;
    const Json found = Json::parse(planned.out, "plan");
    EXPECT_EQ(*found.find("simulated")->integer() > 0, is_searched);

    // The run's record spells out what a plan may leave implied.
    const Json ran = planned_keys(read_job(at("run/job.yaml")));
    int compared = 0;
    for (const auto& [section, members] : *found.find("plans")->array()->front().find("job")->object()) {
      for (const auto& [name, value] : *members.object()) {
        if (name == "shard_group" || name == "sequence") continue;
        const Json* own = ran.find(section)->find(name);
        EXPECT_EQ(own != nullptr ? own->dump() : "auto", value.dump()) << name;
        ++compared;
      }
    }
    EXPECT_GE(compared, 7);
  }
}

// The text has few different tokens, so the router loads the experts unevenly.
TEST_F(Planner, DealsTheExpertsByARunsRoutingAndTheRunGoesOn) {
  const std::string job =
                        "job.yaml model.config.model_type=qwen3_moe model.config.num_key_value_heads=2 "
                        "model.config.num_experts=8 "
                        "model.config.num_experts_per_tok=2 model.config.moe_intermediate_size=8 "
                        "model.config.num_hidden_layers=2 "
                        "parallel.expert=2 ",
                    two = "mpirun --bind-to none -np 2 strata ";
  ASSERT_TRUE(exits(shell(two + "train " + job + "output=whole"), 0));
  ASSERT_TRUE(exits(shell(two + "train " + job + "train.stop_after=1"), 75));
  EXPECT_TRUE(mentions(contents("run/routing.json"), {"\"format\":1", "\"step\":1", "\"layer\":1"}));

  const std::string layer = R"("tokens": [40, 30, 20, 10, 0, 0, 0, 0]})";
  folder.write(
      "run/routing.json",
      fmt::format(
          R"({{"format": 1, "step": 1, "steps": 100, "layers": [{{"layer": 0, {0}, {{"layer": 1, {0}]}})",
          layer));
  EXPECT_TRUE(
      exits(shell(two + "train " + job + "train.stop_after=2"), 75, {"2.00 times", "parallel.expert_order"}));

  const Outcome planned = shell(two + "plan " + job + "--json --out planned.yaml");
  ASSERT_TRUE(exits(planned, 0));
  const Json load = *Json::parse(planned.out, "plan").find("expert_load");
  EXPECT_GT(*load.find("before")->real(), 1.95);
  EXPECT_LT(*load.find("after")->real(), 1.05);

  const Outcome resumed = shell(two + "train planned.yaml");
  ASSERT_TRUE(exits(resumed, 0));
  EXPECT_EQ(resumed.err.find("times its share"), std::string::npos);
  EXPECT_EQ(read_job(at("run/job.yaml")).parallel.expert_order.size(), 2U);
  EXPECT_NEAR(column("run/metrics.jsonl", "loss").at(3), column("whole/metrics.jsonl", "loss").at(3), 1e-5);

  folder.write("run/routing.json", "{");
  EXPECT_TRUE(exits(shell(two + "plan " + job), 0, {"routing.json", "keep their order"}));
}

// A profile's figures depend on the machine, so the test puts its own into the stored one.
TEST_F(Planner, TrainsByTheStoredProfileAndKeepsThatPlan) {
  std::string rows;
  for (int row = 0; row < 8; ++row) rows += "{\"text\": \"a\"}\n";
  folder.write("rows.jsonl", rows);
  const std::string train =
      "mpirun --bind-to none -np 2 strata train job.yaml data.packing=false data.eval= "
      "data.sequence_length=2048 train.global_batch=8 "
      "model.config.hidden_size=256 model.config.max_position_embeddings=2048 parallel.tensor=1 "
      "parallel.pipeline=1 ";
  const Outcome first = shell(train + "output=first");
  ASSERT_EQ(first.status, 0) << first.err;
  EXPECT_TRUE(mentions(first.out, {"planner   chose among", "step time predicted", "measured"}));

  const fs::path stored = fs::directory_iterator(at(".cache/strata/profiles"))->path();
  planner::Cluster cluster = planner::read_cluster(stored);
  ASSERT_EQ(cluster.workers().size(), 2U);
  EXPECT_GT(cluster.nodes[0].cards[1].link_rate, 0);
  const auto store_speeds = [&](double fast, double slow) {
    cluster.nodes[0].cards[0].fp32 = {fast, fast};
    cluster.nodes[0].cards[1].fp32 = {slow, slow};
    write_file_atomically(stored, planner::to_yaml(cluster));
  };
  store_speeds(3e6, 1e6);
  EXPECT_EQ(shell(train + "train.stop_after=1").status, 75);
  ASSERT_EQ(shell("cp -a run copy").status, 0);
  EXPECT_TRUE(mentions(contents("run/job.yaml"), {"batch_shares: [3.0, 1.0]"}));

  store_speeds(1e6, 1e6);  // as if the first profile had been disturbed
  const Outcome again = shell(train);
  EXPECT_EQ(again.status, 0) << again.err;
  EXPECT_TRUE(
      mentions(again.out + again.err, {"keeps the plan that the run had", "Another plan would take"}));
  EXPECT_TRUE(mentions(contents("run/job.yaml"), {"batch_shares: [3.0, 1.0]"}));

  const Outcome listed = shell(train +
                               "output=copy parallel.tensor=auto parallel.pipeline=auto "
                               "'parallel.stages=[{ranks: [0, 1], batch_shares: [1, 3]}]'");
  EXPECT_EQ(listed.status, 0) << listed.err;
  EXPECT_TRUE(mentions(contents("copy/job.yaml"), {"batch_shares: [1.0, 3.0]"}));
}

}  // namespace
}  // namespace strata
