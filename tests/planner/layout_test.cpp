// From the `parallel` keys to a layout, without starting any ranks.

#include "engine/setup/cores.h"
#include "job/settings_reader.h"
#include "job/yaml.h"
#include "models/build_model.h"
#include "planner/keys/batch_sizes.h"
#include "planner/keys/make_layout.h"
#include "tests/support.h"

namespace strata::planner {
namespace {

Job job_from(const std::string& yaml) {
  Job job;
  job.data.sequence_length = 512;
  apply_settings(parse_yaml(yaml, "job.yaml"), {}, job);
  return job;
}

// Of GPT-2 124M, which has 12 layers of 12 heads, and a head that costs as much as five of them.
Layout layout_of(const Job& job, int ranks) {
  Reporter reporter;
  return make_layout(job, build_model(Json::Object{{"model_type", "gpt2"}}, "", ConfigOrigin::job, reporter),
                     ranks);
}

std::string describe_resolved(Job& job, int ranks) {
  const Layout layout = layout_of(job, ranks);
  record_layout(layout, job.parallel);
  return describe(layout, job.parallel);
}

TEST(Layouts, FollowFromTheKeysAndAgainFromTheResolvedJob) {
  const std::tuple<const char*, int, const char*> cases[] = {
      {"", 6, "6 ranks: data 6 x tensor 1 x pipeline 1"},
      {"zero: off, tensor: false, stages: [], wave: 1", 2, "2 ranks: data 2 x tensor 1 x pipeline 1"},
      {"pipeline: 2", 2, "2 ranks: data 1 x tensor 1 x pipeline 2, 9 + 3 layers, 1f1b"},
      {"tensor: 3, zero: 1", 6,
       "6 ranks: data 2 x tensor 3 x pipeline 1, sequence parallel, ZeRO-1 over 6 ranks"},
      {"shard_group: 4", 8,
       "8 ranks: data 8 x tensor 1 x pipeline 1, ZeRO-3 over 4 ranks, layer-major in waves of 1"},
      {"tensor: 2, zero: 1, shard_group: 4", 8,
       "8 ranks: data 4 x tensor 2 x pipeline 1, sequence parallel, ZeRO-1 over 4 ranks"},
      {"zero: 1, shard_group: off", 4, "4 ranks: data 4 x tensor 1 x pipeline 1, ZeRO-1 over 4 ranks"},
      {"pipeline: 2, virtual_stages: 2", 4,
       "4 ranks: data 2 x tensor 1 x pipeline 2, 9 + 3 layers, interleaved"},
      {"stages: [{layers: 7, ranks: [0, 1], batch_shares: [1.5, 0.5], state_shares: [1, 2]}, {layers: 5, "
       "ranks: [3, 2], tensor: 2}]",
       4,
       "4 ranks: data 2 x tensor 1, then data 1 x tensor 2, sequence parallel, ZeRO-3 over 2 ranks, 7 + 5 "
       "layers, "
       "layer-major in waves of 1"}};
  for (const auto& [keys, ranks, expected] : cases) {
    Job job = job_from(fmt::format("parallel: {{{}}}", keys));
    EXPECT_EQ(describe_resolved(job, ranks), expected);
    Job again = job_from(to_yaml(job));
    EXPECT_EQ(describe_resolved(again, ranks), expected);
    EXPECT_EQ(to_yaml(again), to_yaml(job));
  }
}

TEST(Layouts, ThatDoNotFitAreRefusedWithValuesThatDo) {
  const std::tuple<const char*, int, const char*> cases[] = {
      {"data: 2", 1, "Use 1, or start it with mpirun -np 2"},
      {"data: 2, tensor: 2", 8, "Use 4, or start it with mpirun -np 4"},
      {"tensor: 8", 8, "12 key/value heads"},
      {"tensor: 8", 8, "1, 2 or 4 on 8 ranks"},
      {"tensor: 8", 8, "1, 2, 3, 4, 6 or 12"},
      {"tensor: 3", 8, "the 8 ranks. Use 1, 2 or 4, or a multiple of 3"},
      {"tensor: 2, pipeline: 3", 8, "Use 1, 2 or 4, or a multiple of 6"},
      {"pipeline: 16", 16, "fill at most 14"},
      {"pipeline: 4, virtual_stages: 4", 4, "Use 3 or less"},
      {"schedule: 1f1b, virtual_stages: 2", 2, "parallel.schedule=interleaved"},
      {"schedule: zero-bubble, wave: 2", 2, "parallel.schedule=layer-major"},
      {"schedule: round-robin, tensor: 2", 2, "round-robin schedule splits no layer"},
      {"schedule: round-robin, data: 2", 2, "one pipeline of the job's 2 ranks"},
      {"schedule: round-robin, pipeline: 2", 4, "one pipeline of the job's 4 ranks"},
      {"schedule: round-robin, zero: 1", 2, "only once"},
      {"schedule: round-robin, shard_group: 2", 2, "only once"},
      {"schedule: round-robin, virtual_stages: 2", 2, "cuts the model by itself"},
      {"schedule: round-robin, stages: [{ranks: [0, 1]}]", 2, "Remove it"},
      {"zero: 4", 2, "from 0 to 3"},
      {"data: 0", 2, "from 1 to"},
      {"zero: 0, shard_group: 2", 4, "Use parallel.zero=1, 2 or 3"},
      {"tensor: 2, shard_group: 3", 12, "Use 2, 4, 6 or 12"},
      {"pipeline: 3", 16, "Use 1, 2, 4 or 8,"},
      {"shard_group: 4", 6, "Use 1, 2, 3 or 6"},
      {"stages: [{ranks: [0, 1]}]", 3, "Name each of 0 to 2, or start it with mpirun -np 2"},
      {"stages: [{ranks: [0, 1]}, {ranks: [1]}]", 3, "rank 1 twice"},
      {"stages: [{ranks: [0, 2]}]", 2, "are 0 to 1"},
      {"stages: [{ranks: [0], layers: 5}, {ranks: [1], layers: 5}]", 2,
       "10 layers in all, but the model has 12"},
      {"stages: [{ranks: [0], layers: 12}, {ranks: [1]}]", 2, "only some stages"},
      {"stages: [{ranks: 0, layers: 6}, {ranks: 1, layers: 0}, {ranks: 2, layers: 6}]", 3,
       "stages[1].layers is 0"},
      {"stages: [{ranks: [0, 1, 2], tensor: 2}]", 3, "stages[0].tensor is 2"},
      {"stages: [{ranks: [0, 1], batch_shares: [1]}]", 2, "has 1 share, but the stage has 2 replicas"},
      {"stages: [{ranks: [0, 1], batch_shares: [0, 0]}]", 2, "are all 0"},
      {"stages: [{ranks: [0, 1], batch_shares: [1, -1]}]", 2, "batch_shares[1] is '-1'"},
      {"stages: [{ranks: [0, 1], tensor: 2, state_shares: [1, 0]}]", 2, "rank 1's part"},
      {"zero: 0, stages: [{ranks: [0, 1], state_shares: [1, 2]}]", 2, "Use parallel.zero=1, 2 or 3"},
      {"shard_group: 2, stages: [{ranks: [0, 1, 2, 3], state_shares: [1, 2, 2, 1]}]", 4,
       "repeat after every 2 ranks"},
      {"tensor: 2, stages: [{ranks: [0, 1]}]", 2, "contradicts"},
      {"stages: [{rank: [0]}]", 1, "Did you mean ranks?"},
      {"stages: [{ranks: [0], ranks: [0]}]", 1, "twice"},
      {"stages: [{layers: 12}]", 1, "has no ranks"},
      {"stages: 2", 2, "a list of"}};
  for (const auto& [keys, ranks, message] : cases) {
    const std::string yaml = fmt::format("parallel: {{{}}}", keys);
    EXPECT_TRUE(refused([&, ranks = ranks] { layout_of(job_from(yaml), ranks); }, {"job.yaml:1: ", message}))
        << keys;
  }
}

TEST(Layouts, MentionKeysThatShardNothing) {
  for (const auto& [keys, message] :
       {std::pair("zero: 3, shard_group: 1", "shards nothing"),
        {"stages: [{ranks: [0, 1], tensor: 2, state_shares: [1, 3]}]", "no effect"}}) {
    RecordingReporter reporter;
    const Job job = job_from(fmt::format("parallel: {{{}}}", keys));
    mention_idle_keys(job, layout_of(job, 2), reporter);
    EXPECT_TRUE(mentions(reporter.notices.at(0), {message}));
  }
}

TEST(MicroBatches, LoadReplicasEvenlyAndFillPipelines) {
  const std::tuple<const char*, int, int64_t> cases[] = {
      {"{train.global_batch: 32}", 2, 4},
      {"{train.global_batch: 12}", 2, 3},
      {"{train.global_batch: 4}", 3, 2},
      {"{train.global_batch: 63, parallel.stages: [{ranks: [0, 1], batch_shares: [0.33, 0.67]}]}", 2, 4},
      {"{train.global_batch: 16, parallel.pipeline: 2}", 2, 2},
      {"{train.global_batch: 8, parallel.stages: [{ranks: [0, 1], batch_shares: [6, 2]}]}", 2, 2}};
  for (const auto& [yaml, ranks, size] : cases)
    EXPECT_EQ(micro_batch_sizes(job_from(yaml), layout_of(job_from(yaml), ranks), 2048).front(), size)
        << yaml;

  const Job ten = job_from("train.global_batch: 10");
  EXPECT_EQ(micro_batch_count(ten, layout_of(ten, 2), 4), 4);  // 3 and 2 for each replica
  const Job lopsided =
      job_from("{train.global_batch: 8, parallel.stages: [{ranks: [0, 1], batch_shares: [100, 1]}]}");
  EXPECT_TRUE(refused([&] { check_micro_batch(lopsided, layout_of(lopsided, 2), 1); }, {"multiple of 101"}));

  const Job job = job_from("train.global_batch: 6");
  EXPECT_TRUE(refused([&] { check_micro_batch(job, layout_of(job, 8), 1); },
                      {"job.yaml:1: train.global_batch", "multiple of 8"}));
  EXPECT_TRUE(refused(
      [&] { check_micro_batch(job_from("train: {global_batch: 6, micro_batch: 3}"), layout_of(job, 3), 3); },
      {"train.micro_batch is 3", "Use 2 or less"}));
}

TEST(Cores, AreSharedAmongTheRanksOfAHost) {
  const CpuSet all = 0xffff, low = 0x00ff, high = 0xff00;
  EXPECT_EQ(fair_threads(all, {all}, {}), 16);
  EXPECT_EQ(fair_threads(all, {all, all, all}, {}), 5);
  EXPECT_EQ(fair_threads(low, {low, high, low, high}, {}), 4);  // bound to sockets
  EXPECT_EQ(fair_threads(all, {all, all}, 6), 3);
  EXPECT_EQ(fair_threads(1, {1, 1, 1}, 2), 1);
}

}  // namespace
}  // namespace strata::planner
