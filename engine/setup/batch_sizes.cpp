#include "engine/setup/batch_sizes.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/tensor.h"
#include "core/text.h"

namespace strata {
namespace {

constexpr int64_t kMaxMicroBatchTokens = int64_t{1} << 24;
constexpr int64_t kMaxUnitVisits = int64_t{1} << 18;  // a replica's micro-batches times units, in one step
constexpr int64_t kTurnsPerStage = 4;                 // which keep a pipeline's idle time below a fifth

// The fewest micro-batches that give every replica its share exactly, up to a bound above any batch.
int64_t even_count(const Layout& layout) {
  constexpr int64_t kBound = int64_t{1} << 25;
  int64_t count = 1;
  for (const Stage& stage : layout.stages) {
    const int64_t all = std::accumulate(stage.batch_shares.begin(), stage.batch_shares.end(), int64_t{0});
    count = std::min(kBound, std::lcm(count, std::min(kBound, all)));
  }
  return count;
}

int64_t working_replicas(const Stage& stage) {
  return std::count_if(stage.batch_shares.begin(), stage.batch_shares.end(),
                       [](int64_t share) { return share > 0; });
}

int64_t most_micro_batches(const Layout& layout) {
  int64_t replicas = INT64_MAX;
  for (const Stage& stage : layout.stages) replicas = std::min(replicas, working_replicas(stage));
  return kMaxUnitVisits / layout.segments.back().end_unit * replicas;
}

// From `most` down by halves, each the smallest that cuts `total` into as few parts.
std::vector<int64_t> even_parts(int64_t total, int64_t most) {
  std::vector<int64_t> sizes;
  for (; most > 0; most = sizes.back() / 2) sizes.push_back(divide_up(total, divide_up(total, most)));
  return sizes;
}

}  // namespace

std::vector<int64_t> micro_batch_sizes(const Job& job, const Layout& layout, int64_t good_tokens) {
  const int64_t batch = job.train.global_batch;
  if (job.train.micro_batch) return {std::min(*job.train.micro_batch, batch)};
  const int64_t count = even_count(layout);
  const int64_t turns = layout.stage_count() > 1 ? kTurnsPerStage * layout.stage_count() : 1;
  const int64_t most = std::min(good_tokens / job.data.sequence_length.value(), batch / (count * turns));
  return even_parts(divide_up(batch, count), std::max<int64_t>(most, 1));
}

std::vector<int> wave_sizes(const Job& job, const Layout& layout, int64_t micro_batch) {
  if (layout.order != Order::layer_major) return {1};
  int64_t busiest = 1;
  for (const Stage& stage : layout.stages) {
    std::vector<int64_t> counts(stage.replicas());
    for (const int replica :
         deal_micro_batches(stage, static_cast<int>(divide_up(job.train.global_batch, micro_batch))))
      busiest = std::max(busiest, ++counts[replica]);
  }
  if (job.parallel.wave) return {static_cast<int>(std::min(*job.parallel.wave, busiest))};
  const std::vector<int64_t> sizes = even_parts(busiest, busiest);
  return {sizes.begin(), sizes.end()};
}

bool within_step_limit(const Job& job, const Layout& layout, int64_t micro_batch) {
  return divide_up(job.train.global_batch, micro_batch) <= most_micro_batches(layout);
}

void check_micro_batch(const Job& job, const Layout& layout, int64_t micro_batch) {
  const int64_t batch = job.train.global_batch, length = job.data.sequence_length.value();
  if (micro_batch > kMaxMicroBatchTokens / length) {
    throw InputError("{}: {} sequences of {} tokens are past the limit of {} tokens in a micro-batch.",
                     job.locate("train.micro_batch"), micro_batch, length, kMaxMicroBatchTokens);
  }
  for (const Stage& stage : layout.stages) {
    const int64_t replicas = working_replicas(stage);
    if (batch < replicas) {
      throw InputError(
          "{} is {}, too few sequences for {} data-parallel replicas. Use a multiple of {}, or fewer "
          "replicas.",
          job.locate("train.global_batch"), batch, replicas, replicas);
    }
    if (divide_up(batch, micro_batch) < replicas) {
      throw InputError(
          "{} is {}, which cuts the {} sequences of train.global_batch into too few parts for {} "
          "data-parallel replicas. Use {} or less.",
          job.locate("train.micro_batch"), micro_batch, batch, replicas, batch / replicas);
    }
  }
  if (!within_step_limit(job, layout, micro_batch)) {
    throw InputError(
        "{} is {}, which takes more micro-batches of {} than this model's limit of {} in a step. Lower it, "
        "or raise train.micro_batch.",
        job.locate("train.global_batch"), batch, micro_batch, most_micro_batches(layout));
  }
}

void mention_uneven_load(const Job& job, const Layout& layout, int64_t micro_batch, Reporter& reporter) {
  const int64_t count = even_count(layout), batch = job.train.global_batch;
  if (count == 1 || batch % (count * micro_batch) == 0) return;
  reporter.notice(
      fmt::format("{} is {}, which does not give the replicas their shares exactly in micro-batches of {}, "
                  "so some will wait. A multiple of {} would.",
                  job.locate("train.global_batch"), batch, micro_batch, count * micro_batch));
}

}  // namespace strata
