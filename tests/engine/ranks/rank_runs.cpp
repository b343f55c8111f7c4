// ranks_test [emulated|gpu], under mpirun.

#include "tests/engine/ranks/rank_runs.h"

#include <map>

#include "core/cpu/cpu_device.h"
#include "core/cuda/plugin_loader.h"

namespace strata {
namespace {

// GoogleTest passes nothing to a test.
World* whole_world = nullptr;
std::string back_end;  // emulated or gpu; anything else is the CPU
uint64_t runs = 0;

bool is_cuda() {
  return back_end == "emulated" || back_end == "gpu";
}

class CountingGroup final : public RankGroup {
 public:
  CountingGroup(std::unique_ptr<RankGroup> inner, std::atomic<int64_t>& bytes)
      : RankGroup(inner->rank(), inner->job_ranks(), inner->timeout_seconds()),
        inner_(std::move(inner)),
        bytes_(bytes) {}

  std::unique_ptr<RankGroup> split(int colour, int key) override {
    std::unique_ptr<RankGroup> part = inner_->split(colour, key);
    return part ? std::make_unique<CountingGroup>(std::move(part), bytes_) : nullptr;
  }

  void transfer(std::span<const Send> sends, std::span<const Receive> receives,
                std::string_view purpose) override {
    for (const Send& send : sends) bytes_ += send.from.extent_bytes();
    inner_->transfer(sends, receives, purpose);
  }

  void transfer_control(std::span<const Send> sends, std::span<const Receive> receives,
                        double timeout_seconds) override {
    inner_->transfer_control(sends, receives, timeout_seconds);
  }

 private:
  std::unique_ptr<RankGroup> inner_;
  std::atomic<int64_t>& bytes_;
};

class PartOfWorld final : public World {
 public:
  PartOfWorld(RankGroup& ranks, int ranks_of_host) : ranks_(ranks), ranks_of_host_(ranks_of_host) {}

  RankGroup& ranks() override { return ranks_; }
  int local_rank() const override { return ranks_.rank() % ranks_of_host_; }
  int host() const override { return ranks_.rank() - local_rank(); }
  Vitals& vitals() override { return whole_world->vitals(); }
  void send_beat(const Beat& /*beat*/, int /*peer*/) override {}
  std::vector<Beat> receive_beats() override { return {}; }
  [[noreturn]] void abort(int exit_status) override {
    whole_world->abort(exit_status);
    std::abort();
  }

 private:
  RankGroup& ranks_;
  int ranks_of_host_;
};

// No size here is a multiple of much, and the weights are large enough for the gradient to be clipped.
const std::map<std::string, std::string>& deep_models() {
  static const std::map<std::string, std::string> models = {
      {"deep_gpt2", "model_type: gpt2, n_embd: 24, n_head: 12, n_inner: 50, n_layer: 6, n_positions: 32"},
      {"deep_llama",
       "model_type: llama, hidden_size: 24, num_attention_heads: 12, num_key_value_heads: 6, "
       "intermediate_size: 41, "
       "num_hidden_layers: 6, attention_bias: true, mlp_bias: true, pad_token_id: 40, tie_word_embeddings: "
       "false"},
      {"deep_qwen3",
       "model_type: qwen3, hidden_size: 20, num_attention_heads: 8, num_key_value_heads: 8, head_dim: 4, "
       "intermediate_size: 30, num_hidden_layers: 6, tie_word_embeddings: true"},
      {"deep_moe",
       "model_type: qwen3_moe, hidden_size: 24, num_attention_heads: 12, num_key_value_heads: 6, head_dim: "
       "4, "
       "intermediate_size: 30, num_hidden_layers: 4, tie_word_embeddings: true, num_experts: 11, "
       "num_experts_per_tok: 3, moe_intermediate_size: 5, norm_topk_prob: true, router_aux_loss_coef: 0.3"}};
  return models;
}

}  // namespace

int started_ranks() {
  return whole_world->ranks().size();
}

int started_rank() {
  return whole_world->ranks().rank();
}

bool is_emulated() {
  return back_end == "emulated";
}

void on_ranks(int ranks, const std::function<void(Site&)>& work, int ranks_of_host) {
  RankGroup& all = whole_world->ranks();
  const TemporaryFolder folder;
  const std::filesystem::path shared = all.all_gather(folder.path().string()).front();
  const uint64_t seed = ++runs * all.size() + all.rank();
  if (std::unique_ptr<RankGroup> part = all.split(all.rank() < ranks ? 0 : -1, 0)) {
    std::atomic<int64_t> bytes_sent = 0;
    CountingGroup group(std::move(part), bytes_sent);
    PartOfWorld world(group, ranks_of_host > 0 ? ranks_of_host : ranks);
    const auto device = is_cuda()
                            ? open_cuda_device({.emulated = back_end == "emulated", .local_rank = all.rank()})
                            : open_cpu_device({.threads = 1, .disturbance_seed = seed});
    Site site = {{.hub = {.offline = true},
                  .cache_folder = shared / "cache",
                  .device = device.get(),
                  .world = &world,
                  .disturbance_seed = seed},
                 shared,
                 bytes_sent};
    work(site);
  }
  all.barrier();
}

Job job_with(const std::string& model, const std::string& keys) {
  Job job = reference_job(model);
  job.threads = 1;
  job.train.global_batch = 12;
  job.data.eval = job.data.train;
  if (is_cuda()) job.train.steps = 3;
  if (const auto found = deep_models().find(model); found != deep_models().end()) {
    job.model.from.clear();
    job = with(job, "model: {config: {vocab_size: 67, initializer_range: 0.2, " + found->second + "}}");
  }
  return with(job, keys);
}

std::vector<Sequence> read_samples(const Samples& samples, Range positions) {
  std::vector<Sequence> sequences(positions.count);
  for (int64_t i = 0; i < positions.count; ++i) samples.order().read(positions.first + i, sequences[i]);
  return sequences;
}

Outcome run_at(Site& site, Job job) {
  RankGroup& ranks = site.environment.world->ranks();
  job.output = site.folder / "run";
  Outcome outcome;
  train(job, site.environment, outcome);
  if (ranks.rank() == 0 && job.export_.at_end) outcome.weights = read_weights(job.output / "model");
  if (ranks.rank() == 0) std::filesystem::remove_all(job.output);
  return outcome;
}

}  // namespace strata

int main(int argc, char** argv) {
  using namespace strata;
  if (argc > 1) back_end = argv[1];
  const auto world = open_world(Launch::from_process(), {.timeout_seconds = 300});
  whole_world = world.get();
  GTEST_FLAG_SET(brief, world->ranks().rank() > 0);
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
