#include <cmath>
#include <numeric>

#include "launcher/job_file.h"
#include "launcher/plan/launch_line.h"
#include "launcher/plan/plan_view.h"
#include "parallel/verifier/verify.h"
#include "planner/compile.h"
#include "planner/first_fit.h"
#include "planner/plan_job.h"
#include "tests/planner/planning.h"

namespace strata::planner {
namespace {

// Every value of every key, with shares of up to 3, and no shortcut of the search's.
class Enumeration {
 public:
  explicit Enumeration(const Planning& planning) : planning_(planning), given_(planning.problem.given) {
    extend({}, (1U << planning.problem.workers.size()) - 1, planning.problem.layers);
  }

  double best = HUGE_VAL;
  int tried = 0;

 private:
  static std::vector<std::vector<int64_t>> shares_of(size_t count) {
    std::vector<std::vector<int64_t>> all;
    for (int code = 0; code < 1 << (2 * count); ++code) {
      std::vector<int64_t> shares(count);
      for (size_t place = 0; place < count; ++place) shares[place] = code >> (2 * place) & 3;
      if (std::reduce(shares.begin(), shares.end(), int64_t{0},
                      [](int64_t a, int64_t b) { return std::gcd(a, b); }) == 1)
        all.push_back(shares);
    }
    return all;
  }

  void extend(const Choice& choice, unsigned free, int layers_left) {
    if (layers_left == 0 && !choice.stages.empty()) try_settings(choice);
    for (unsigned taken = free; taken != 0; taken = (taken - 1) & free) {
      Choice::Stage stage;
      for (int worker = 0; taken >> worker != 0; ++worker) {
        if ((taken >> worker & 1U) != 0) stage.workers.push_back(worker);
      }
      const std::vector<Worker>& workers = planning_.problem.workers;
      const bool is_pair = stage.workers.size() == 2 &&
                           workers[stage.workers[0]].node == workers[stage.workers[1]].node &&
                           workers[stage.workers[0]].pool == workers[stage.workers[1]].pool;
      for (stage.tensor = 1; stage.tensor <= (is_pair ? 2 : 1); ++stage.tensor) {
        const bool shards = given_.zero != 0 && stage.tensor == 1;
        for (const auto& batch : shares_of(stage.workers.size() / stage.tensor)) {
          for (const auto& state :
               shards ? shares_of(stage.workers.size())
                      : std::vector<std::vector<int64_t>>{std::vector<int64_t>(stage.workers.size(), 1)}) {
            for (int layers = 0; layers <= layers_left; ++layers) {
              Choice longer = choice;
              longer.stages.push_back({layers, stage.workers, stage.tensor, batch, state});
              extend(longer, free & ~taken, layers_left - layers);
            }
          }
        }
      }
    }
  }

  void try_settings(Choice choice) {
    const Problem& problem = planning_.problem;
    Settings& settings = choice.settings;
    const bool has_replicas =
        std::ranges::any_of(choice.stages, [](const auto& stage) { return stage.batch_shares.size() > 1; });
    for (settings.micro_batch = 1; settings.micro_batch <= problem.sequences; ++settings.micro_batch) {
      for (settings.zero = 0; settings.zero <= (has_replicas ? 3 : 0); ++settings.zero) {
        for (const Recompute recompute : {Recompute::none, Recompute::selective, Recompute::full}) {
          for (const Order order :
               {Order::one_f_one_b, Order::interleaved, Order::zero_bubble, Order::layer_major}) {
            settings.recompute = recompute;
            settings.order = order;
            if (choice.stages.size() == 1 && (order == Order::interleaved || order == Order::zero_bubble))
              continue;
            const bool has_waves = order == Order::layer_major,
                       has_segments = has_waves || order == Order::interleaved;
            for (settings.virtual_stages = 1;
                 settings.virtual_stages <= (has_segments ? problem.layers + 2 : 1);
                 ++settings.virtual_stages) {
              for (settings.wave = 1;
                   settings.wave <= (has_waves ? divide_up(problem.sequences, settings.micro_batch) : 1);
                   ++settings.wave) {
                if (given_.allows(settings)) try_one(choice);
              }
            }
          }
        }
      }
    }
  }

  void try_one(const Choice& choice) {
    try {
      const Outcome outcome = try_choice(choice, planning_.problem);
      ++tried;
      if (outcome.fits()) best = std::min(best, outcome.prediction.step_seconds);
    } catch (const InputError&) {
      return;  // the engine refuses it
    }
  }

  const Planning& planning_;
  const Given& given_;
};

void expect_verified(const Outcome& outcome, const Planning& planning) {
  const Scenario scenario = planning.problem.scenario(outcome.choice);
  std::vector<CommTrace> traces;
  for (int rank = 0; rank < std::ssize(scenario.workers); ++rank) {
    Plan plan = scenario.plan;
    scenario.settle(plan, rank);
    const RankPlan rank_plan(plan, rank);
    const std::vector<Program> programs = compile(rank_plan);
    verify(programs, rank_plan);
    traces.push_back(comm_trace_of(programs, rank_plan));
  }
  verify_communication(traces, scenario.plan);
}

struct Case {
  std::string_view cluster, keys;
};

TEST(Search, FindsTheOptimumOfSmallClusters) {
  const Case cases[] = {
      {"nodes: [{gpu: [RTX-4090, RTX-3090]}]",
       "model.config.num_hidden_layers: 2, train.global_batch: 3, parallel.virtual_stages: 1, "
       "offload.recompute: none, "
       "train.micro_batch: 1"},
      {"nodes: [{gpu: [{like: L4, memory: 4000MiB}, {like: A10G, memory: 4100MiB}]}]",
       "model.config.num_hidden_layers: 2, train.global_batch: 2, parallel.wave: 1, parallel.virtual_stages: "
       "1, parallel.schedule: 1f1b"},
      {"nodes: [{gpu: A100-40GB, gpus: 2, network: 10Gbit/s}, {gpu: H100, network: 10Gbit/s}]",
       "model.config.num_hidden_layers: 3, train.global_batch: 6, parallel.zero: 0, offload.recompute: none, "
       "train.micro_batch: 2, "
       "parallel.wave: 1"},
      {"nodes: [{gpu: L4, network: 25Gbit/s}, {gpu: A10G, network: 25Gbit/s}, {gpu: RTX-4090, network: "
       "25Gbit/s}]",
       "data.sequence_length: 2048, train.global_batch: 4, parallel.zero: 0, offload.recompute: none, "
       "parallel.schedule: zero-bubble"},
  };
  for (const auto& [cluster, keys] : cases) {
    const Planning planning(cluster, keys);
    const Enumeration all(planning);
    ASSERT_GT(all.tried, 50) << cluster;
    const Findings findings = planning.find(0.25);
    EXPECT_LE(findings.plans.at(0).prediction.step_seconds, all.best * (1 + 1e-4))
        << cluster << " of " << all.tried;
    for (const Outcome& plan : findings.plans) expect_verified(plan, planning);
  }
}

constexpr std::string_view kLab =
    "nodes: [{gpu: A100-40GB, gpus: 4, network: 100Gbit/s}, {gpu: RTX-4090, gpus: 2, network: 25Gbit/s}, "
    "{gpu: L4, gpus: 2, network: 25Gbit/s}]";

TEST(Search, IsNeverWorseThanAnEvenLayout) {
  const Planning planning(kLab, "train.global_batch: 16, data.sequence_length: 4096");
  const Findings findings = planning.find(0.1);
  for (const Outcome& plan : findings.plans) expect_verified(plan, planning);
  const double even = findings.best_even.value().prediction.step_seconds;
  EXPECT_LT(findings.plans.at(0).prediction.step_seconds, 0.8 * even);
  EXPECT_LT(findings.plans.at(0).prediction.step_seconds,
            findings.best_single.value().prediction.step_seconds);
  for (const auto& [data, tensor, pipeline] :
       {std::tuple(8, 1, 1), {4, 2, 1}, {2, 4, 1}, {4, 1, 2}, {2, 2, 2}, {1, 4, 2}, {2, 1, 4}, {1, 2, 4}}) {
    const Planning one(kLab, fmt::format("train.global_batch: 16, data.sequence_length: 4096, parallel: "
                                         "{{data: {}, tensor: {}, pipeline: {}}}",
                                         data, tensor, pipeline));
    EXPECT_LE(even, one.find(0.02).plans.at(0).prediction.step_seconds * (1 + 1e-4))
        << data << tensor << pipeline;
  }
}

TEST(Search, KeepsTheJobsKeysWhateverTheThreads) {
  const Planning planning(
      kLab, "parallel.tensor: 2, parallel.zero: 2, offload.recompute: full, train.micro_batch: 2");
  const auto find = [&](int threads) {
    return search(planning.problem, {.threads = threads, .effort = 0.05});
  };
  const Findings findings = find(1);
  ASSERT_FALSE(findings.plans.empty());
  for (const Outcome& plan : findings.plans) {
    const Job job = planning.problem.job_for(plan.choice);
    EXPECT_EQ(std::tuple(job.parallel.zero, job.offload.recompute, job.train.micro_batch),
              std::tuple(2, Recompute::full, 2));
    for (const Choice::Stage& stage : plan.choice.stages) EXPECT_EQ(stage.tensor, 2);
  }
  EXPECT_EQ(findings_as_json(findings, planning.problem).dump(),
            findings_as_json(find(3), planning.problem).dump());
}

// The file lists the nodes of the two sites in turn.
TEST(Search, CutsThePipelineAtTheSlowLink) {
  const std::string node = "{gpu: A100-40GB, gpus: 2, network: 400Gbit/s, site: ";
  const Planning planning(fmt::format("{{uplink: 20Gbit/s, nodes: [{0}a}}, {0}b}}, {0}a}}, {0}b}}]}}", node),
                          "model.config: {model_type: llama, vocab_size: 4096, hidden_size: 8192, "
                          "intermediate_size: 28672, num_hidden_layers: 8, "
                          "num_attention_heads: 64, num_key_value_heads: 8}, train.global_batch: 64");
  const Choice choice = planning.find(0.1).plans.at(0).choice;
  EXPECT_EQ(choice.workers_by_rank().size(), 8U);
  int crossings = 0, site = planning.problem.workers[choice.stages.front().workers.front()].site;
  for (const Choice::Stage& stage : choice.stages) {
    const int own = planning.problem.workers[stage.workers.front()].site;
    crossings += std::exchange(site, own) != own ? 1 : 0;
    for (const int worker : stage.workers) EXPECT_EQ(planning.problem.workers[worker].site, own);
  }
  EXPECT_EQ(crossings, 1);
}

TEST(Search, LeavesOutACardThatOnlyHinders) {
  const Planning planning("nodes: [{hosts: [box], gpu: [{like: L4, pcie: 10MB/s}, H100, H100]}]",
                          "data.sequence_length: 4096");
  const Choice choice = planning.find(0.05).plans.at(0).choice;
  EXPECT_EQ(launch_line(choice, planning.problem.workers, "it's.yaml"),
            "mpirun --bind-to none -np 2 env CUDA_VISIBLE_DEVICES=1,2 strata train 'it'\\''s.yaml'");
}

// The CUDA back end refuses Turing cards. Another trainer's published runs may have had them.
TEST(Search, LeavesOutCardsThatTheBackEndRefuses) {
  for (const char* keys : {"", "parallel.schedule: round-robin, offload.parameters: auto"}) {
    const Planning planning("nodes: [{gpu: [Titan-RTX, {like: RTX-2080, memory: 80GiB}, L4]}]", keys);
    EXPECT_EQ(launch_line(planning.find(0.05).plans.at(0).choice, planning.problem.workers, "j.yaml"),
              "env CUDA_VISIBLE_DEVICES=2 strata train j.yaml");
    EXPECT_TRUE(mentions(planning.cluster.describe_old_cards(), {"8.0", "Titan-RTX", "RTX-2080"}));
  }
  EXPECT_TRUE(refused([] { Planning("nodes: [{gpu: RTX-2080-Ti}]", ""); }, {"8.0", "RTX-2080-Ti"}));
  EXPECT_EQ(Planning("{nodes: [{gpu: RTX-2080-Ti}], software: {overlap: no}}", "").problem.workers.size(), 1);
}

// mpirun counts a host's slots once, so each mention must give them all.
TEST(LaunchLine, GivesAHostAllItsSlotsInEachPart) {
  const Cluster cluster = parse_cluster(R"(nodes:
  - {hosts: a, host_memory: 1GB, network: 1GB/s, gpu: &one {threads: 1, fp32: 1GFLOPS, memory_bandwidth: 1GB/s}}
  - {hosts: b, host_memory: 1GB, network: 1GB/s, gpu: [*one, {threads: 2, fp32: 1GFLOPS, memory_bandwidth: 1GB/s}]})",
                                        "cluster");
  EXPECT_EQ(launch_line({.stages = {{.workers = {0, 1, 2}}}}, cluster.workers(), "j.yaml"),
            "mpirun --bind-to none -np 2 --host a:1,b:2 strata train j.yaml threads=1 : "
            "-np 1 --host b:2 strata train j.yaml threads=2");
}

TEST(Search, RotatesOnTheFastestCardsOfOneNode) {
  const Planning planning(
      "nodes: [{gpu: L4, gpus: 2, network: 1GB/s}, {gpu: [RTX-4090, {like: RTX-4090, bf16: 15TFLOP/s}, "
      "RTX-4090], network: 1GB/s}]",
      "parallel.schedule: round-robin, offload.parameters: auto, train.micro_batch: 1, parallel.wave: 4");
  const Outcome outcome = planning.find().plans.at(0);
  EXPECT_EQ(outcome.choice.workers_by_rank(), (std::vector{2, 4}));
  EXPECT_EQ(planning.problem.job_for(outcome.choice).parallel.schedule, Order::round_robin);
  expect_verified(outcome, planning);
}

TEST(Search, RecomputesOnlyTheBlocksThatItMust) {
  constexpr std::string_view kCard = "nodes: [{gpu: {like: L4, memory: 6GiB}}]";
  constexpr std::string_view kKeys =
      "model.config.num_hidden_layers: 8, data.sequence_length: 8192, model.config.max_position_embeddings: "
      "8192";
  const Planning planning(kCard, kKeys);
  const Outcome outcome = plan_job(planning.problem).plans.at(0);
  const std::vector<Recompute> chosen = planning.problem.draft(outcome.choice).plan.recompute;
  EXPECT_NE(chosen.at(1), chosen.at(8));
  EXPECT_LT(outcome.fullness(), 0.97);
  EXPECT_FALSE(planning.problem.job_for(outcome.choice).offload.recompute);
  expect_verified(outcome, planning);
  EXPECT_EQ(Choice::from_bytes(outcome.choice.to_bytes()).stages.at(0).spared,
            outcome.choice.stages.at(0).spared);
  for (const char* uniform : {"none", "selective", "full"}) {
    for (const Outcome& other :
         Planning(kCard, fmt::format("{}, offload.recompute: {}", kKeys, uniform)).find().plans)
      EXPECT_LT(outcome.prediction.step_seconds, other.prediction.step_seconds) << uniform;
  }
}

// Recomputing costs it next to nothing here, since the head outweighs the blocks. Without that, activations
// reach the disk.
TEST(Search, SparesTheDiskWhereThatIsNearlyAsFast) {
  constexpr std::string_view kCard =
      "nodes: [{gpu: {like: L4, memory: 3400MiB}, host_memory: 320MiB, nvme: {read: 50GB/s, write: 50GB/s}}]";
  const std::string keys =
      "model.lora: {rank: 4}, model.config.vocab_size: 1000000, model.config.hidden_size: 256, "
      "model.config.intermediate_size: 1024, "
      "model.config.num_hidden_layers: 6, data.sequence_length: 16384, model.config.max_position_embeddings: "
      "16384, offload.activations: auto";
  const Outcome gentle = Planning(kCard, keys).find().plans.at(0);
  const Outcome fastest = Planning(kCard, keys + ", offload.recompute: none").find().plans.at(0);
  ASSERT_GT(fastest.prediction.written_bytes, 0);
  ASSERT_LT(fastest.prediction.step_seconds, gentle.prediction.step_seconds);
  EXPECT_EQ(gentle.prediction.written_bytes, 0);
}

// docs/gpu.md has that run.
TEST(Search, PredictsTheMeasuredH100Run) {
  Job job = read_job("benchmarks/gpu/job.yaml");
  Reporter reporter;
  const Model model = build_model(Json::read(job.model.config_path), "config", ConfigOrigin::file, reporter);
  const Cluster cluster = parse_cluster("nodes: [{gpu: H100}]", "cluster");
  const Findings findings = plan_job({{job, model, make_optimizer(job.optimizer)->state()}, cluster});
  EXPECT_NEAR(64 * 2048 / findings.plans.at(0).prediction.step_seconds / 59623, 1, 0.05);
}

TEST(Search, OffloadsOnlyWhatDoesNotFit) {
  constexpr std::string_view kSmall = "nodes: [{gpu: {like: L4, memory: 2200MiB}, host_memory: 8GiB}]";
  const Findings resident = Planning(kSmall, "").find(0.02);
  ASSERT_TRUE(resident.plans.empty());
  EXPECT_TRUE(resident.near_misses.at(0).usage.is_short_of(Tier::device));
  EXPECT_EQ(resident.near_misses.at(0).usage.limits.allowed[0], 664 * kMiB);

  const Planning planning(kSmall,
                          "offload: {parameters: auto, gradients: auto, optimizer: auto, activations: auto}");
  const Outcome outcome = planning.find(0.02).plans.at(0);
  const auto [device, host, nvme] = outcome.prediction.memory.at(0);
  EXPECT_GT(device, int64_t{560} << 20);
  EXPECT_GT(host, int64_t{600} << 20);
  EXPECT_EQ(nvme, 0);
  expect_verified(outcome, planning);
}

TEST(Survey, LeavesOnDiskWhatAKeyPutsThere) {
  const auto usage = [](std::string_view keys) {
    const Planning planning("nodes: [{gpu: L4, nvme: {read: 1GB/s, write: 1GB/s, size: 4MiB}}]", keys);
    return Survey().usage(planning.problem, leanest_choice(planning.problem, usual_choice(planning.problem)),
                          Survey::Extent::programs);
  };
  EXPECT_TRUE(usage("offload.optimizer: auto, offload.activations: auto").fits());
  for (const char* keys : {"offload.optimizer: nvme", "offload.optimizer: auto, offload.activations: nvme"})
    EXPECT_TRUE(usage(keys).is_short_of(Tier::nvme)) << keys;
}

// 71M parameters take 52 bytes each: 12 offloaded, three checkpoints of 12, and the export. The changes leave
// 40, 26 and 20.
TEST(Refusal, NamesTheLeastChangeThatFitsTheDisk) {
  for (const auto& [size, named, keys] :
       {std::tuple("3200MB", "with checkpoint.keep=1.", "checkpoint.keep: 1"),
        {"2300MB", "with optimizer.state=bf16.", "checkpoint.keep: 2, optimizer.state: bf16"},
        {"1650MB", "with checkpoint.keep=1 optimizer.state=bf16.",
         "checkpoint.keep: 1, optimizer.state: bf16"}}) {
    const std::string cluster =
        fmt::format("nodes: [{{gpu: L4, nvme: {{read: 1GB/s, write: 1GB/s, size: {}}}}}]", size);
    const auto plan = [&](const std::string& own) {
      return plan_job(Planning(cluster, "offload.optimizer: nvme, " + own).problem);
    };
    EXPECT_TRUE(refused([&] { plan("checkpoint.keep: 2"); }, {named}));
    EXPECT_TRUE(plan(keys).plans.at(0).fits()) << keys;
  }
}

}  // namespace
}  // namespace strata::planner
