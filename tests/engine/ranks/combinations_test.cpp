// A seeded sample of all combinations, on emulated CUDA, against one CPU process.
// combinations_test emulated [--gtest_random_seed=SEED] [--gtest_filter='*/NUMBER'], on eight ranks.

#include <fmt/format.h>

#include "core/random.h"
#include "tests/emulator/emulator.h"
#include "tests/engine/ranks/rank_runs.h"

namespace strata {
namespace {

constexpr int kDraws = 200;

struct Arrangement {
  std::string name;
  int ranks;
  std::string keys;  // members of `parallel`
  int replicas = 1, stages = 1;
};

// A tensor degree of 2 suits every model here.
const std::vector<Arrangement> kArrangements = {
    {"alone", 1, "data: 1"},
    {"data", 3, "data: 3", 3},
    {"shard-groups", 4, "data: 4", 4},
    {"tensor", 2, "tensor: 2"},
    {"pipeline", 3, "pipeline: 3", 1, 3},
    {"data+tensor", 4, "tensor: 2", 2},
    {"data+pipeline", 4, "pipeline: 2", 2, 2},
    {"tensor+pipeline", 4, "tensor: 2, pipeline: 2", 1, 2},
    {"data+tensor+pipeline", 8, "tensor: 2, pipeline: 2", 2, 2},
    {"uneven", 4, "stages: [{ranks: [0, 1], batch_shares: [2, 1]}, {ranks: [2, 3], tensor: 2}]", 2, 2},
    {"round-robin", 3, "pipeline: 3", 1, 3},
};

// Only combinations that Strata offers are drawn, so a refusal fails the test.
class Combination {
 public:
  Combination(uint64_t seed, int number) : key_(random_bits(random_key(seed, "combinations"), number)) {
    model = draw("model", {"deep_gpt2", "deep_llama", "deep_qwen3"});
    draw_layout();
    draw_offloading();
    draw_training();
    // Streams that run only when the host waits show a missing wait of the host, which random ones may hide.
    stream_seed = draw("streams", {"random", "random", "random", "lazy"}) == "lazy" ? 0 : key_ | 1;
  }

  std::string model;
  int ranks = 1;
  std::vector<std::string> what;  // keys that the one process has too
  std::vector<std::string> how;   // keys of this run alone
  uint64_t stream_seed = 0;
  std::vector<std::string> values;  // AXIS=VALUE

 private:
  size_t index_below(size_t count, std::string_view axis) const {
    return random_bits(random_key(key_, axis), 0) % count;
  }

  std::string draw(std::string_view axis, const std::vector<std::string>& choices) {
    const std::string& choice = choices[index_below(choices.size(), axis)];
    values.push_back(fmt::format("{}={}", axis, choice));
    return choice;
  }

  std::string draw_key(std::string_view key, const std::vector<std::string>& choices) {
    const std::string choice = draw(key, choices);
    how.push_back(fmt::format("{}: {}", key, choice));
    return choice;
  }

  void draw_layout() {
    const Arrangement& layout = kArrangements[index_below(kArrangements.size(), "layout")];
    draw("layout", {layout.name});
    ranks = layout.ranks;
    how.push_back("parallel: {" + layout.keys + "}");
    rotates_ = layout.name == "round-robin";

    std::vector<std::string> schedules = {"1f1b", "layer-major"};
    if (layout.stages > 1) schedules.insert(schedules.end(), {"interleaved", "zero-bubble"});
    if (rotates_) schedules = {"round-robin"};
    const std::string schedule = draw_key("parallel.schedule", schedules);
    if (rotates_ || schedule == "layer-major") draw_key("parallel.wave", {"2", "3"});
    if (layout.name == "shard-groups") {
      draw_key("parallel.zero", {"1", "2", "3"});
      how.emplace_back("parallel.shard_group: 2");
    } else if (layout.replicas > 1) {
      draw_key("parallel.zero", {"0", "1", "2", "3"});
    }
    if (layout.keys.find("tensor") != std::string::npos) draw_key("parallel.sequence", {"true", "false"});
    draw_key("train.micro_batch", {"1", "2"});
  }

  void draw_offloading() {
    const std::vector<std::string> tiers = {"device", "host", "nvme"};
    draw_key("offload.parameters", rotates_ ? std::vector<std::string>{"host"} : tiers);
    draw_key("offload.gradients", tiers);
    draw_key("offload.activations", tiers);
    if (draw_key("offload.optimizer", tiers) != "device") draw_key("offload.host_updates", {"0", "0.5", "1"});
    draw_key("offload.recompute", {"none", "selective", "full"});
  }

  void draw_training() {
    const std::string lora = draw("lora", {"off", "off", "adapters", "adapters+tokens"});
    if (lora != "off") {
      what.push_back(fmt::format("model.lora: {{rank: 3, alpha: 12{}}}, optimizer.lr: 3e-3",
                                 lora == "adapters" ? "" : ", train_tokens: [4, 5, 12, 60, 66]"));
    }
    const bool is_gpt2 = model == "deep_gpt2";
    const std::string frozen = draw("frozen", {"nothing", "nothing", "first-layers", "parts"});
    if (frozen == "first-layers") {
      // The embedding stays free for the tokens that LoRA trains.
      const char* embedding = lora == "adapters+tokens" ? ""
                              : is_gpt2                 ? ", '*.wte', '*.wpe'"
                                                        : ", '*.embed_tokens'";
      what.push_back(fmt::format("model.freeze: ['*.{}.[0-2]'{}]", is_gpt2 ? "h" : "layers", embedding));
    } else if (frozen == "parts") {
      what.emplace_back(is_gpt2 ? "model.freeze: ['*.4.mlp', '*.ln_1', '*.c_attn.bias']"
                                : "model.freeze: ['*.k_proj', '*.up_proj', '*.3']");
    }
    what.push_back("data.packing: " + draw("data.packing", {"true", "false"}));
  }

  uint64_t key_;
  bool rotates_ = false;
};

class Sample : public testing::TestWithParam<int> {};

TEST_P(Sample, MatchesOneCpuProcess) {
  const Combination drawn(GTEST_FLAG_GET(random_seed), GetParam());
  ASSERT_LE(drawn.ranks, started_ranks());
  if (started_rank() == 0) {
    fmt::print("drawn: {}\n", fmt::join(drawn.values, " "));
    std::fflush(stdout);  // a fault of the emulator ends all ranks at once
  }
  Job plain = job_with(drawn.model, fmt::format("{}", fmt::join(drawn.what, ", ")));
  plain.data.eval.clear();
  Job job = plain;
  for (const std::string& key : drawn.how) job = with(job, key);

  emulator::reset({.seed = drawn.stream_seed == 0 ? 0 : drawn.stream_seed + 2 * started_rank()});
  on_ranks(drawn.ranks, [&](Site& site) {
    const int64_t launches = emulator::counts().launches;
    const Outcome outcome = run_at(site, job);
    EXPECT_GT(emulator::counts().launches, launches);
    EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess) << "a fault while the job was taken down";
    if (started_rank() == 0) expect_close(outcome, run(plain));
  });
}

INSTANTIATE_TEST_SUITE_P(Combinations, Sample, testing::Range(0, kDraws));

}  // namespace
}  // namespace strata
