// What only ranks on GPUs do, on emulated CUDA.

#include "core/random.h"
#include "models/build_model.h"
#include "planner/compile.h"
#include "tests/emulator/nccl/meters.h"
#include "tests/engine/ranks/rank_runs.h"

namespace strata {
namespace {

using emulator::nccl::meters_of_stand_in;

void on_gpus(int count, const Job& job,
             const std::function<void(const PreparedJob&, const ModelInputs&, Ranks&)>& work) {
  on_ranks(count, [&](Site& site) {
    Reporter reporter;
    Ranks ranks(site.environment.world, reporter);
    const ModelInputs inputs(job, site.environment, reporter);
    work(PreparedJob(job, Purpose::train, inputs, site.environment, ranks), inputs, ranks);
  });
}

std::vector<Sequence> random_sequences(int count, int length = 16) {
  std::vector<Sequence> sequences(count,
                                  {std::vector<int32_t>(length), std::vector<int32_t>(length), {length}});
  uint64_t draws = 0;
  for (Sequence& sequence : sequences) {
    for (int32_t& token : sequence.tokens) token = static_cast<int32_t>(random_bits(1, draws++) % 60);
    for (int32_t& target : sequence.targets) target = static_cast<int32_t>(random_bits(1, draws++) % 60);
  }
  return sequences;
}

void expect_overlap_to_change_no_bit(int degree, const Job& job) {
  on_gpus(degree, job, [&](const PreparedJob& prepared, const ModelInputs& inputs, Ranks& ranks) {
    struct Result {
      double loss = 0;
      int64_t collectives = 0;
      std::vector<float> gradients;
    };
    const auto run = [&](bool overlaps) {
      planner::CompiledPlan plan = prepared.plan();
      plan.plan.overlaps = overlaps;
      plan.programs = planner::compile(plan.rank_plan());
      const Model model = split_model(inputs.model(), {ranks.rank(), degree, true, overlaps});
      const ProcessGroups groups(prepared.device(), plan.rank_plan(), ranks.group());
      Engine engine(prepared.device(), model, plan, groups, {}, inputs.initial_weights(job, {}),
                    ranks.reporter());
      const int64_t before = meters_of_stand_in().launches;
      Result result = {engine.step(random_sequences(*job.train.global_batch, 32), 1e-2).loss};
      result.collectives = meters_of_stand_in().launches - before;
      engine.finish_updates();
      const Program& program = plan.programs.front();
      for (const State::Group& group : program.state.groups) {
        engine.scan(group.gradient, program.buffers[group.gradient].elements(),
                    [&](int64_t /*first*/, std::span<const float> values) {
                      result.gradients.insert(result.gradients.end(), values.begin(), values.end());
                    });
      }
      return result;
    };
    ASSERT_TRUE(prepared.plan().plan.overlaps);
    const Result overlapped = run(true), serial = run(false);
    EXPECT_EQ(overlapped.collectives > serial.collectives, !prepared.plan().shape.fp8_products);
    EXPECT_EQ(overlapped.loss, serial.loss);
    EXPECT_TRUE(overlapped.gradients == serial.gradients);
    EXPECT_LT(std::ranges::count(serial.gradients, 0.0F), std::ssize(serial.gradients) / 2);
  });
}

// Enough tokens and a wide enough MLP that every product is cut, on ranks with rows before and after their
// own.
TEST(CoreOverlap, ChangesNoBit) {
  if (!is_emulated()) GTEST_SKIP();
  const Job job = job_with("deep_llama",
                           "model.config: {num_hidden_layers: 2, intermediate_size: 800, "
                           "num_attention_heads: 3, num_key_value_heads: 3, "
                           "vocab_size: 67, hidden_size: 24, model_type: llama, mlp_bias: false}, "
                           "parallel.tensor: 3, offload.recompute: full, data.sequence_length: 32, "
                           "train: {precision: bf16, global_batch: 48, micro_batch: 48}");
  expect_overlap_to_change_no_bit(3, job);
}

// In FP8 only the weights' gradients are cut.
TEST(CoreOverlap, ChangesNoBitInFp8) {
  if (!is_emulated()) GTEST_SKIP();
  expect_overlap_to_change_no_bit(
      2, with(fp8_job(),
              "model.config.intermediate_size: 1024, parallel.tensor: 2, data.sequence_length: 32, "
              "threads: 1, train: {global_batch: 1, micro_batch: 1}"));
}

TEST(CoreTensorGroup, StartsNoThreadForItsCollectives) {
  if (!is_emulated()) GTEST_SKIP();
  on_gpus(2, job_with("qwen3", "parallel.tensor: 2, train.micro_batch: 1"),
          [](const PreparedJob& prepared, auto&, auto&) {
            const auto engine = prepared.start({});
            const int64_t launches = meters_of_stand_in().launches, threads = meters_of_stand_in().threads;
            engine->total_loss(random_sequences(2));
            EXPECT_GT(meters_of_stand_in().launches - launches, 16);
            EXPECT_EQ(meters_of_stand_in().threads - threads, 1) << "for the sum of the loss";
          });
}

TEST(CoreCommunicators, HaveTakenAllTheirMemoryWhenTheArenasAreSized) {
  if (!is_emulated()) GTEST_SKIP();
  struct Case {
    const char* layout;
    int64_t bytes;  // of each of the stand-in's connections
    planner::Communicators estimate;
  };
  using planner::communicators_of;
  const Case cases[] = {{"tensor: 2, zero: 3", 400 * kMiB, communicators_of({.zero = 3}, {4, 4, 1, 4, 2})},
                        {"pipeline: 2, zero: 1", kMiB, communicators_of({.zero = 1}, {4, 4, 2, 2, 1})},
                        {"zero: 1, transport: int8", 400 * kMiB,
                         communicators_of({.zero = 1}, {4, 4, 1, 4, 1, Transport::int8})},
                        {"schedule: round-robin, wave: 1", 400 * kMiB,
                         communicators_of({.order = Order::round_robin}, {4, 4, 4, 1, 1})}};
  for (const Case& each : cases) {
    SCOPED_TRACE(each.layout);
    const Job job = job_with(
        "qwen3", fmt::format("parallel: {{{}}}, train: {{global_batch: 4, micro_batch: 1}}", each.layout));
    const int64_t usual = meters_of_stand_in().bytes_of_connection.exchange(each.bytes);
    on_gpus(4, job, [&](const PreparedJob& prepared, auto&, auto&) {
      const int64_t held = meters_of_stand_in().held_bytes;
      const int64_t left = prepared.device().info().free_bytes - held;
      EXPECT_NEAR(prepared.plan().plan.budget_bytes[static_cast<int>(Tier::device)], left - 1024 * kMiB, kMiB)
          << "which leaves 1 GiB for the libraries";
      // A communicator has two algorithms, and a peer two directions.
      EXPECT_GE(held, 2 * each.estimate.groups * each.bytes);
      EXPECT_LE(held, 2 * (each.estimate.groups + each.estimate.near_peers) * each.bytes);
      const auto engine = prepared.start({});
      for (int step = 0; step < 2; ++step) engine->step(random_sequences(4), 1e-2);
      engine->total_loss(random_sequences(4));
      EXPECT_EQ(meters_of_stand_in().held_bytes, held);
    });
    meters_of_stand_in().bytes_of_connection = usual;
  }
}

}  // namespace
}  // namespace strata
