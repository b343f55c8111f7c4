#include "planner/keys/batch_sizes.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/tensor.h"
#include "core/text.h"

namespace strata::planner {
namespace {

constexpr int64_t kMaxMicroBatchTokens = int64_t{1} << 24;
constexpr int64_t kMaxUnitVisits = int64_t{1} << 18;  // a replica's micro-batches times units, in one step
constexpr int64_t kTurnsPerStage = 4;                 // which keep a pipeline's idle time below a fifth

// Shares such as 0.33 and 0.67 are met well enough by a few micro-batches.
constexpr double kTolerableImbalance = 1.02;

int64_t working_replicas(const Stage& stage) {
  return std::ranges::count_if(stage.batch_shares, [](int64_t share) { return share > 0; });
}

// The fewest micro-batches that give each replica its share.
int64_t even_count(const Stage& stage) {
  const int64_t all = std::accumulate(stage.batch_shares.begin(), stage.batch_shares.end(), int64_t{0});
  std::vector<int64_t> counts(stage.replicas());
  int64_t dealt = 0, idle = working_replicas(stage);
  for (const int replica : deal_micro_batches(stage, static_cast<int>(std::min(all, 256 * idle)))) {
    ++dealt;
    if (++counts[replica] == 1) --idle;
    // The replica that was dealt to last finishes last.
    const double fair = static_cast<double>(dealt * stage.batch_shares[replica]) / static_cast<double>(all);
    if (idle == 0 && static_cast<double>(counts[replica]) <= kTolerableImbalance * fair) break;
  }
  return dealt;
}

// Likewise on every stage, up to a bound above any batch.
int64_t even_count(const Layout& layout) {
  int64_t count = 1;
  for (const Stage& stage : layout.stages)
    count = std::min(int64_t{1} << 25, std::lcm(count, even_count(stage)));
  return count;
}

// In a step, for each replica of one of the layout's stages.
std::vector<int> micro_batches_of_replicas(const Job& job, const Layout& layout, const Stage& stage,
                                           int64_t micro_batch) {
  std::vector<int> counts(stage.replicas());
  const auto all = static_cast<int>(micro_batch_count(job, layout, micro_batch));
  for (const int replica : deal_micro_batches(stage, all)) ++counts[replica];
  return counts;
}

// The busiest replica's micro-batches in a step.
int longest_wave(const Job& job, const Layout& layout, int64_t micro_batch) {
  int most = 1;
  for (const Stage& stage : layout.stages)
    most = std::max(most, std::ranges::max(micro_batches_of_replicas(job, layout, stage, micro_batch)));
  return most;
}

void check_every_replica_works(const Job& job, const Layout& layout, int64_t micro_batch) {
  const int64_t batch = job.train.global_batch.value();
  for (const Stage& stage : layout.stages) {
    const int64_t replicas = working_replicas(stage);
    const int64_t idle = std::ranges::count(micro_batches_of_replicas(job, layout, stage, micro_batch), 0);
    if (idle > stage.replicas() - replicas) {
      throw InputError(
          "{} is {}, too few sequences to give each of {} data-parallel replicas its share. Use a multiple "
          "of {}, or fewer replicas.",
          job.locate("train.global_batch"), batch, replicas, even_count(layout));
    }
    if (job.train.micro_batch && stage.expert_shares.empty() && divide_up(batch, micro_batch) < replicas &&
        micro_batch > divide_up(batch, replicas)) {
      throw InputError(
          "{} is {}, which cuts the {} sequences of train.global_batch into too few parts for {} "
          "data-parallel replicas. Use {} or less.",
          job.locate("train.micro_batch"), micro_batch, batch, replicas, batch / replicas);
    }
  }
}

int64_t most_micro_batches(const Layout& layout) {
  int64_t replicas = INT64_MAX;
  for (const Stage& stage : layout.stages) replicas = std::min(replicas, working_replicas(stage));
  const int units = layout.segments[layout.segment_count() - layout.backward_segments - 1].end_unit;
  return kMaxUnitVisits / units * replicas;
}

}  // namespace

std::vector<int64_t> even_parts(int64_t total, int64_t most) {
  std::vector<int64_t> sizes;
  for (; most > 0; most = sizes.back() / 2) sizes.push_back(divide_up(total, divide_up(total, most)));
  return sizes;
}

int64_t micro_batch_count(const Job& job, const Layout& layout, int64_t micro_batch) {
  const int64_t batch = job.train.global_batch.value();
  const int64_t fewest = fewest_micro_batches(layout, batch, micro_batch);
  // A replica that has experts for others takes its turn, even with a micro-batch that is all padding.
  return round_up(std::max(fewest, std::min(batch, round_up(fewest, even_count(layout)))),
                  layout.stages.front().expert);
}

std::vector<int64_t> micro_batch_sizes(const Job& job, const Layout& layout, int64_t good_tokens) {
  const int64_t batch = job.train.global_batch.value();
  if (job.train.micro_batch) return {std::min(*job.train.micro_batch, batch)};
  const int64_t count = even_count(layout);
  const int64_t turns = layout.stage_count() > 1 ? kTurnsPerStage * layout.stage_count() : 1;
  const int64_t each =
      divide_up(fewest_micro_batches(layout, batch, 1), count);  // the busiest replica's sequences
  const int64_t most = std::min(good_tokens / job.data.sequence_length.value(), each / turns);
  return even_parts(each, std::max<int64_t>(most, 1));
}

std::vector<int> wave_sizes(const Job& job, const Layout& layout, int64_t micro_batch) {
  if (!layout.has_waves()) return {1};
  const int64_t longest = longest_wave(job, layout, micro_batch);
  if (job.parallel.wave) return {static_cast<int>(std::min(*job.parallel.wave, longest))};
  const std::vector<int64_t> sizes = even_parts(longest, longest);
  return {sizes.begin(), sizes.end()};
}

bool within_step_limit(const Job& job, const Layout& layout, int64_t micro_batch) {
  return divide_up(job.train.global_batch.value(), micro_batch) <= most_micro_batches(layout);
}

void check_micro_batch(const Job& job, const Layout& layout, int64_t micro_batch) {
  const int64_t length = job.data.sequence_length.value();
  if (micro_batch > kMaxMicroBatchTokens / length) {
    throw InputError("{}: {} sequences of {} tokens are past the limit of {} tokens in a micro-batch.",
                     job.locate("train.micro_batch"), micro_batch, length, kMaxMicroBatchTokens);
  }
  if (!within_step_limit(job, layout, micro_batch)) {
    throw InputError(
        "{} is {}, which takes more micro-batches of {} than this model's limit of {} in a step. Lower it, "
        "or raise train.micro_batch.",
        job.locate("train.global_batch"), job.train.global_batch.value(), micro_batch,
        most_micro_batches(layout));
  }
  check_every_replica_works(job, layout, micro_batch);
}

void mention_idle_ranks(const Job& job, const Layout& layout, int64_t micro_batch, Reporter& reporter) {
  if (const int64_t count = even_count(layout); job.train.global_batch.value() % count != 0) {
    reporter.notice(
        fmt::format("{} is {}, which does not give the replicas their shares exactly, so some will wait. A "
                    "multiple of {} would.",
                    job.locate("train.global_batch"), job.train.global_batch.value(), count));
  }
  const int filling = std::min(layout.stage_count(), longest_wave(job, layout, micro_batch));
  if (layout.order == Order::layer_major && layout.wave < filling) {
    reporter.notice(
        fmt::format("Waves of {} leave most of the {} stages idle. Use a parallel.wave of {} or more, or "
                    "parallel.schedule=1f1b.",
                    layout.wave, layout.stage_count(), filling));
  }
}

}  // namespace strata::planner
