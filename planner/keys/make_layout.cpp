#include "planner/keys/make_layout.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/text.h"

namespace strata::planner {
namespace {

// Asking how to shard is asking to shard.
int64_t choose_zero(const Job& job) {
  const Job::Parallel& keys = job.parallel;
  if (keys.zero == 0 && keys.shard_group > 1) {
    throw InputError("{} is {}, but parallel.zero is 0, which shards nothing. Use parallel.zero=1, 2 or 3.",
                     job.locate("parallel.shard_group"), *keys.shard_group);
  }
  const bool has_shares =
      std::ranges::any_of(keys.stages, [](const Job::Stage& stage) { return !stage.state_shares.empty(); });
  return keys.zero.value_or(keys.shard_group > 1 || has_shares ? 3 : 0);
}

bool any_stage(const Layout& layout, int Stage::*degree) {
  return std::ranges::any_of(layout.stages, [&](const Stage& stage) { return stage.*degree > 1; });
}

// In ranks.
int largest_shard_group(const Layout& layout) {
  int most = 1;
  for (const Stage& stage : layout.stages) most = std::max(most, stage.shard_group * stage.tensor);
  return most;
}

// Layer-major order moves sharded weights and gradients once for a whole wave.
Order choose_order(const Job& job, const Layout& layout) {
  const Job::Parallel& keys = job.parallel;
  const bool moves_state = layout.shards_gradients && any_stage(layout, &Stage::shard_group);
  const Order order = keys.schedule.value_or(moves_state || keys.wave > 1 ? Order::layer_major
                                             : keys.virtual_stages > 1    ? Order::interleaved
                                                                          : Order::one_f_one_b);
  if (keys.wave > 1 && order != Order::layer_major) {
    throw InputError("{} is {}, but this schedule has no waves. Use auto, or parallel.schedule=layer-major.",
                     job.locate("parallel.wave"), *keys.wave);
  }
  if (keys.virtual_stages > 1 && order != Order::layer_major && order != Order::interleaved) {
    throw InputError(
        "{} is {}, but this schedule gives each stage one run of layers. Use auto, or "
        "parallel.schedule=interleaved.",
        job.locate("parallel.virtual_stages"), *keys.virtual_stages);
  }
  return order;
}

// Empty if the job leaves them to be balanced.
std::vector<int> listed_blocks(const Job& job, const Model& model) {
  std::vector<int> blocks;
  for (const Job::Stage& stage : job.parallel.stages) {
    if (stage.layers) blocks.push_back(static_cast<int>(*stage.layers));
  }
  if (blocks.empty()) return blocks;
  const std::string key = job.locate("parallel.stages");
  const auto stages = static_cast<int>(job.parallel.stages.size());
  if (std::ssize(blocks) != stages)
    throw InputError("{} gives layers for only some stages. Give them for all, or for none.", key);
  if (const int64_t all = std::accumulate(blocks.begin(), blocks.end(), int64_t{0}); all != model.layers)
    throw InputError("{} has {} in all, but the model has {}. Make them add up.", key, count_of(all, "layer"),
                     model.layers);
  for (int stage = 1; stage + 1 < stages; ++stage) {
    if (blocks[stage] == 0)
      throw InputError("{}[{}].layers is 0, which only the first and the last stage may be.", key, stage);
  }
  return blocks;
}

// The most segments that each stage can be cut into. The embedding or the head can be one.
int most_segments(const std::vector<int>& blocks) {
  const auto stages = static_cast<int>(blocks.size());
  int most = INT32_MAX;
  for (int stage = 0; stage < stages; ++stage)
    most = std::min(most, blocks[stage] + (stage == 0 ? 1 : 0) + (stage == stages - 1 ? 1 : 0));
  return most;
}

std::vector<Segment> make_segments(const Job& job, const Model& model, const Layout& layout) {
  const int64_t length = job.data.sequence_length.value();
  const std::vector<UnitCost> units = model.cost({.tokens = length, .sequence_length = length}).units;
  const int stages = layout.stage_count();
  if (stages > std::ssize(units)) {
    throw InputError("{} makes {} stages, but {}, the embedding and the head fill at most {}.",
                     job.locate(job.parallel.stages.empty() ? "parallel.pipeline" : "parallel.stages"),
                     stages, count_of(model.layers, "layer"), units.size());
  }
  const std::vector<int> listed = listed_blocks(job, model);
  const int most = listed.empty() ? static_cast<int>(units.size()) / stages : most_segments(listed);
  if (job.parallel.virtual_stages > most) {
    throw InputError("{} is {}, but some stage has too few layers to cut so often. Use {} or less.",
                     job.locate("parallel.virtual_stages"), *job.parallel.virtual_stages, most);
  }

  int each = layout.order == Order::interleaved ? std::min(2, most) : 1;
  if (layout.order == Order::layer_major)
    each = most_segments(listed.empty() ? balance_stages(units, stages, 1) : listed);
  each = static_cast<int>(job.parallel.virtual_stages.value_or(std::max(each, 1)));
  return cut_segments(units, listed.empty() ? balance_stages(units, stages, each) : listed, each);
}

}  // namespace

Layout make_layout(const Job& job, const Model& model, int ranks) {
  check_expert_order(job, model);
  if (job.parallel.schedule == Order::round_robin)
    return round_robin_layout(job, static_cast<int>(model.units.size()), ranks);
  const int64_t zero = choose_zero(job);
  Layout layout = {.stages = make_stages(job, model, ranks, zero > 0),
                   .is_listed = !job.parallel.stages.empty(),
                   .shards_gradients = zero >= 2,
                   .shards_weights = zero >= 3};
  layout.splits_sequence = job.parallel.sequence.value_or(true) && any_stage(layout, &Stage::tensor);
  layout.order = choose_order(job, layout);
  layout.segments = make_segments(job, model, layout);
  return layout;
}

int64_t fewest_ranks(const Job::Parallel& keys) {
  if (keys.stages.empty())
    return keys.data.value_or(keys.expert.value_or(1)) * keys.tensor.value_or(1) * keys.pipeline.value_or(1);
  int64_t ranks = 0;
  for (const Job::Stage& stage : keys.stages) ranks += std::ssize(stage.ranks);
  return ranks;
}

void mention_idle_keys(const Job& job, const Layout& layout, Reporter& reporter) {
  for (size_t number = 0; number < layout.stages.size(); ++number) {
    const Stage& stage = layout.stages[number];
    if (stage.shard_group > 1) continue;
    if (job.parallel.zero > 0 && stage.replicas() > 1) {
      return reporter.notice(
          fmt::format("{} leaves one replica in each group, so parallel.zero shards nothing. Use auto, or a "
                      "larger group.",
                      job.locate("parallel.shard_group")));
    }
    if (std::ranges::min(stage.state_shares) != std::ranges::max(stage.state_shares)) {
      reporter.notice(
          fmt::format("{}[{}].state_shares have no effect: only replicas share state, and a replica's ranks "
                      "hold equal parts.",
                      job.locate("parallel.stages"), number));
    }
  }
}

void record_layout(const Layout& layout, Job::Parallel& keys) {
  if (keys.stages.empty()) {
    keys.data = layout.stages.front().replicas();
    keys.tensor = layout.stages.front().tensor;
    keys.pipeline = layout.stage_count();
  }
  keys.expert = layout.stages.front().expert;
  keys.zero = keys.zero.value_or(layout.shards_weights ? 3 : 0);
  if (keys.shard_group.value_or(0) == 0) keys.shard_group = keys.zero > 0 ? largest_shard_group(layout) : 1;
  keys.sequence = layout.splits_sequence;
  keys.schedule = layout.order;
  keys.virtual_stages = layout.rotates() ? 1 : layout.segment_count() / layout.stage_count();
  keys.wave = layout.wave;
}

std::vector<int> blocks_of_stages(const Layout& layout) {
  std::vector<int> blocks(layout.stage_count());
  if (layout.rotates()) return blocks;
  for (int segment = 0; segment < layout.segment_count(); ++segment)
    blocks[layout.stage_of(segment)] +=
        layout.segments[segment].end_unit - layout.segments[segment].first_unit;
  --blocks.front();
  --blocks.back();
  return blocks;
}

std::string describe(const Layout& layout, const Job::Parallel& keys) {
  if (layout.rotates()) {
    return fmt::format("{}: round-robin over {} forward and {} backward segments, in waves of {}",
                       count_of(layout.rank_count(), "rank"),
                       layout.segment_count() - layout.backward_segments, layout.backward_segments,
                       layout.wave);
  }
  std::vector<std::string> shapes;
  shapes.reserve(layout.stages.size());
  for (const Stage& stage : layout.stages)
    shapes.push_back(fmt::format("data {} x tensor {}", stage.replicas(), stage.tensor));
  std::string text = fmt::format("{}: ", count_of(layout.rank_count(), "rank"));
  text += keys.stages.empty() ? fmt::format("{} x pipeline {}", shapes.front(), layout.stage_count())
                              : fmt::to_string(fmt::join(shapes, ", then "));
  if (const int expert = layout.stages.front().expert; expert > 1)
    text += fmt::format(", experts over {} replicas", expert);
  if (layout.splits_sequence) text += ", sequence parallel";
  if (any_stage(layout, &Stage::shard_group))
    text += fmt::format(", ZeRO-{} over {} ranks", keys.zero.value(), largest_shard_group(layout));

  if (layout.stage_count() > 1)
    text += fmt::format(", {} layers", fmt::join(blocks_of_stages(layout), " + "));
  if (layout.stage_count() > 1 || layout.order == Order::layer_major)
    text += ", " + Job{.parallel = keys}.text_of("parallel.schedule");
  if (layout.order == Order::layer_major) text += fmt::format(" in waves of {}", layout.wave);
  return text;
}

}  // namespace strata::planner
