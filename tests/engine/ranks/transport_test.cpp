// Compressed gradients in whole jobs, against the same layout in fp32.

#include <cmath>
#include <numeric>

#include "core/hash.h"
#include "tests/engine/ranks/rank_runs.h"

namespace strata {
namespace {

struct TransportCase {
  std::string name;
  int ranks;
  int ranks_of_host;  // 0: all
  std::string model;
  std::string format;
  std::string layout;  // members of `parallel`
};

void PrintTo(const TransportCase& each, std::ostream* out) {
  *out << each.format << " on " << each.ranks << " ranks: " << each.layout;
}

Job job_in(const std::string& format, const std::string& model, const std::string& layout) {
  Job job =
      job_with(model, fmt::format("train.micro_batch: 2, parallel: {{transport: {}, {}}}", format, layout));
  job.data.eval.clear();
  return job;
}

// What a rank has after one step.
struct FirstStep {
  std::vector<std::vector<float>> shards;  // of each group's gradient
  std::vector<bool> stays_whole;
  std::vector<std::string> places;  // of each shard in the model, which its copies have too
  int64_t bytes_sent = 0;
};

FirstStep first_step(Site& site, const Job& job) {
  Reporter reporter;
  Ranks ranks(site.environment.world, reporter);
  const ModelInputs inputs(job, site.environment, reporter);
  const PreparedJob prepared(job, Purpose::train, inputs, site.environment, ranks);
  Datasets datasets(job, inputs, site.environment, reporter);
  Samples samples(job, Samples::Part::train, datasets, reporter);
  const auto engine = prepared.start(prepared.open_weights());
  FirstStep result;
  site.bytes_sent = 0;
  engine->step(read_samples(samples, {0, 12}), 1e-2);
  result.bytes_sent = site.bytes_sent;
  engine->finish_updates();
  const RankPlan own = prepared.plan().rank_plan();
  for (int group = 0; group < own.plan().group_count(); ++group) {
    const Placement& placement = own.placement(group);
    std::vector<float>& shard = result.shards.emplace_back();
    result.stays_whole.push_back(own.model().groups[group].spec.stays_whole());
    result.places.push_back(std::to_string(own.members(placement.copies).front()));
    if (!placement.updates()) continue;
    engine->scan(prepared.plan().programs.front().state.groups[group].gradient, placement.shard,
                 [&](int64_t /*first*/, std::span<const float> values) {
                   shard.insert(shard.end(), values.begin(), values.end());
                 });
  }
  return result;
}

class EveryTransport : public testing::TestWithParam<TransportCase> {};

// One rounding to int8 has a deviation of at most half a step, which is under 1 / 127 of the largest of 16
// values. So its error has at most 4 / 127 of their norm, and that of bf16 at most 2^-8. The terms of a sum
// round independently and are nearly orthogonal, and no value is rounded more than three times.
TEST_P(EveryTransport, GivesTheGradientWithinItsRoundingAndTheSameBitsToAllCopies) {
  const TransportCase& each = GetParam();
  const auto check = [&](Site& site) {
    const FirstStep exact = first_step(site, job_in("fp32", each.model, each.layout));
    const FirstStep got = first_step(site, job_in(each.format, each.model, each.layout));
    RankGroup& ranks = site.environment.world->ranks();
    const double bound = std::sqrt(3.0) * (each.format == "int8" ? 4.0 / 127 : 0x1p-8);
    double all_errors = 0;
    for (size_t group = 0; group < exact.shards.size(); ++group) {
      const std::vector<float>& shard = got.shards[group];
      double error = 0, norm = 0;
      for (size_t i = 0; i < shard.size(); ++i) {
        error += std::pow(shard[i] - exact.shards[group][i], 2);
        norm += std::pow(exact.shards[group][i], 2);
      }
      EXPECT_LE(std::sqrt(error), exact.stays_whole[group] ? 0 : bound * std::sqrt(norm))
          << "group " << group;
      all_errors += error;

      const std::string place = got.places[group] + ":";
      const std::string own = place + digest(pack(shard));
      for (const std::string& other : ranks.all_gather(shard.empty() ? "" : own))
        EXPECT_TRUE(shard.empty() || !other.starts_with(place) || other == own) << "group " << group;
    }
    EXPECT_TRUE(std::ranges::count(ranks.all_gather(all_errors > 0 ? "rounded" : ""), "rounded") > 0);
  };
  on_ranks(each.ranks, check, each.ranks_of_host);
}

// Names that start with Core also run on emulated CUDA and under ThreadSanitizer.
const TransportCase kTransportCases[] = {
    {"CoreDataOnTwoHosts", 4, 2, "gpt2", "int8", "zero: 0"},
    {"CoreZero3InWaves", 2, 0, "gpt2", "bf16", "zero: 3, wave: 2"},
    {"Zero1OnUnequalHosts", 5, 3, "deep_llama", "int8", "zero: 1"},
    {"Zero2OnOneHost", 3, 0, "deep_qwen3", "int8", "zero: 2, schedule: 1f1b"},
    {"ShardsWithinHosts", 4, 2, "deep_gpt2", "int8", "zero: 3, shard_group: 2"},
    {"UnequalShards", 4, 2, "deep_gpt2", "int8",
     "zero: 2, stages: [{ranks: [0, 2, 1, 3], state_shares: [3, 0, 1, 2], batch_shares: [1, 2, 0, 3]}]"},
    {"TensorAndTiedPipeline", 8, 0, "deep_qwen3", "bf16", "tensor: 2, pipeline: 2, zero: 0"},
    {"Experts", 4, 2, "deep_moe", "int8", "expert: 2, zero: 0"},
    {"ShardedExperts", 4, 0, "deepseek_v3", "int8", "expert: 2, zero: 3"}};

INSTANTIATE_TEST_SUITE_P(Ranks, EveryTransport, testing::ValuesIn(kTransportCases),
                         [](const auto& info) { return info.param.name; });

// Of n bytes of gradients, four ranks on one host send 6 n in the message's format. On two hosts they send 4
// n to their neighbours in fp32, and only 2 n to the other host.
TEST(Transport, SendsWhatTheoryHas) {
  for (const int ranks_of_host : {0, 2}) {
    const auto check = [&](Site& site) {
      Reporter reporter;
      Ranks ranks(site.environment.world, reporter);
      const auto sum_of_ranks = [&](int64_t own) {
        const std::vector<int64_t> all = ranks.share(own);
        return static_cast<double>(std::reduce(all.begin(), all.end()));
      };
      const FirstStep exact = first_step(site, job_in("fp32", "deep_llama", "zero: 0"));
      double bytes = 0;
      for (size_t group = 0; group < exact.shards.size(); ++group)
        bytes += exact.stays_whole[group] ? 0 : 4.0 * static_cast<double>(exact.shards[group].size());
      const double others = sum_of_ranks(exact.bytes_sent) - 6 * bytes;
      const double sent = sum_of_ranks(first_step(site, job_in("int8", "deep_llama", "zero: 0")).bytes_sent);
      constexpr double kPart = 8.5 / 32, kPadding = 15 * 24 * 8;  // of each message of each group
      EXPECT_NEAR(sent - others, (ranks_of_host == 0 ? 6 * kPart : 4 + 2 * kPart) * bytes + kPadding / 2,
                  kPadding / 2);
    };
    on_ranks(4, check, ranks_of_host);
  }
}

TEST(Transport, TrainsAsFp32DoesAndRepeatsItsBitsAfterAResumeOnOtherTiers) {
  const auto check = [&](Site& site) {
    const std::string layout = "zero: 2, wave: 1";
    const Job job = job_in("int8", "deep_qwen3", layout);
    const Outcome whole = run_at(site, job);
    EXPECT_TRUE(started_rank() != 0 || mentions(whole.facts.at("transport"), {"nodes", "int8"}));

    Job first = with(job, "train.stop_after: 4, checkpoint.every: 4");
    first.output = site.folder / "run";
    Outcome start;
    train(first, site.environment, start);
    Outcome resumed = run_at(site, with(job, "offload: {gradients: nvme, optimizer: host, recompute: full}"));
    if (started_rank() != 0) return;
    resumed.steps.insert(resumed.steps.begin(), start.steps.begin(), start.steps.end());
    expect_same_bits(resumed, whole);
    const Job alone = job_in("fp32", "deep_qwen3", "zero: 0");
    expect_bf16_close(whole, run(alone), alone);
  };
  on_ranks(3, check, 2);
}

TEST(Transport, SaysWhenItHasNothingToCompress) {
  const auto check = [&](Site& site) {
    const Outcome outcome = run_at(site, with(job_in("int8", "gpt2", "pipeline: 2"), "train.steps: 1"));
    EXPECT_FALSE(outcome.facts.contains("transport"));
    EXPECT_TRUE(started_rank() != 0 || std::ranges::any_of(outcome.notices, [](const std::string& notice) {
                  return notice.find("parallel.transport") != std::string::npos;
                }));
  };
  on_ranks(4, check, 2);  // each stage has a host
}

}  // namespace
}  // namespace strata
