#include "engine/setup/plan_search.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "engine/run/batch_layout.h"
#include "engine/setup/batch_sizes.h"
#include "engine/setup/kernel_scratch.h"
#include "models/build_model.h"
#include "parallel/footprint.h"
#include "parallel/plan_rotation.h"

namespace strata {
namespace {

constexpr int64_t kTransferBytes = int64_t{16} << 20;  // holds at least a row of any matrix

// Beyond these, products get no faster.
struct GoodSizes {
  int64_t micro_batch_tokens;
  int64_t logit_tokens;
};
constexpr GoodSizes kCpuSizes = {2048, 1024};
constexpr GoodSizes kGpuSizes = {16384, 8192};

const GoodSizes& good_sizes(const Device& device) {
  return device.info().shares_host_memory ? kCpuSizes : kGpuSizes;
}

// A tie period bounds a wave, and its tokens' gradients are kept until it ends.
constexpr int64_t kTiePeriodTokens = int64_t{1} << 17;
constexpr int64_t kLongestTiePeriod = 64;

}  // namespace

PlanSearch::PlanSearch(const PlanInputs& inputs, Layout layout, Ranks& ranks)
    : inputs_(inputs), job_(inputs.job), layout_(std::move(layout)), rank_(ranks.rank()) {
  const std::vector<int64_t> totals = ranks.share(inputs.device.info().total_bytes);
  smallest_device_bytes_ = *std::min_element(totals.begin(), totals.end());
  for (const Stage& stage : layout_.stages) {
    token_multiple_ = std::lcm(token_multiple_, kTokenMultiple * stage.tensor);
    if (!models_.contains(stage.tensor))
      models_.emplace(stage.tensor,
                      split_model(inputs.whole_model, {0, stage.tensor, layout_.splits_sequence}));
  }
  micro_batches_ = micro_batch_sizes(job_, layout_, good_sizes(inputs.device).micro_batch_tokens);
  ranks.together([&] { check_micro_batch(job_, layout_, micro_batches_.front()); });
  std::erase_if(micro_batches_, [&](int64_t size) { return !within_step_limit(job_, layout_, size); });
}

std::vector<int> PlanSearch::waves(int64_t micro_batch) const {
  if (layout_.rotates() && !job_.parallel.wave) {
    // The wave decides the order of sums, so it must not follow from the job's recomputation.
    const Choice usual = {
        .micro_batch = micro_batch, .order = layout_.order, .recompute = usual_recomputations().front()};
    return rotation_waves(draft(usual).plan, static_cast<int>(hiding_wave(micro_batch)));
  }
  std::vector<int> sizes = wave_sizes(job_, layout_, micro_batch);
  const int period = tie_period(micro_batch);
  const bool is_tied = inputs_.own_model.cost(shape_for(1)).tied_group >= 0;
  if (job_.parallel.wave || !is_tied || !delays_tied_gradient(layout_) || sizes.front() <= period)
    return sizes;
  sizes.clear();
  for (int size = period; size > 0; size /= 2) sizes.push_back(size);
  return sizes;
}

int64_t PlanSearch::hiding_wave(int64_t micro_batch) const {
  return good_sizes(inputs_.device).micro_batch_tokens / (micro_batch * job_.data.sequence_length.value());
}

int64_t PlanSearch::good_wave(int64_t micro_batch) const {
  return std::min<int64_t>(waves(micro_batch).front(),
                           std::max<int64_t>(layout_.stage_count(), hiding_wave(micro_batch)));
}

// Zero-bubble order keeps a stage's activations until its weight gradients, which would undo recomputation.
std::vector<Order> PlanSearch::orders() const {
  const bool is_open =
      !job_.parallel.schedule && layout_.stage_count() > 1 && layout_.order == Order::one_f_one_b;
  if (is_open && recomputations().front() == Recompute::none) return {Order::zero_bubble, layout_.order};
  return {layout_.order};
}

std::vector<Recompute> PlanSearch::recomputations() const {
  if (inputs_.purpose != Purpose::train) return {Recompute::none};
  if (job_.offload.recompute) return {*job_.offload.recompute};
  return usual_recomputations();
}

// In round-robin order, what is kept must cross to another GPU, which takes longer than computing it again.
std::vector<Recompute> PlanSearch::usual_recomputations() const {
  if (layout_.rotates() && !inputs_.device.info().shares_host_memory) return {Recompute::full};
  return {Recompute::none, Recompute::selective, Recompute::full};
}

CompiledPlan PlanSearch::draft(const Choice& choice) const {
  CompiledPlan result = {.shape = shape_for(choice.micro_batch),
                         .micro_batch = choice.micro_batch,
                         .recompute = choice.recompute,
                         .rank = rank_};
  Plan& plan = result.plan;
  plan = {.purpose = inputs_.purpose,
          .layout = layout_,
          .dtype = result.shape.dtype,
          .optimizer_dtype = job_.optimizer.state};
  plan.layout.wave = choice.wave;
  if (!layout_.rotates()) plan.layout.order = choice.order;  // no other order can run its layout
  for (const Stage& stage : plan.layout.stages)
    plan.models.push_back(models_.at(stage.tensor).cost(result.shape));
  plan.micro_batches = static_cast<int>(micro_batch_count(job_, plan.layout, choice.micro_batch));
  plan.recompute.assign(plan.unit_count(), choice.recompute);
  if (layout_.rotates()) plan_rotation(plan);
  plan.batch_bytes = BatchLayout(result.shape).bytes();
  for (const ParameterGroup& group : inputs_.whole_model.groups)
    plan.transfer_bytes =
        std::clamp(group.elements() * size_of(DType::f32), plan.transfer_bytes, kTransferBytes);
  plan.tie_period = tie_period(choice.micro_batch);
  plan.takes_snapshots = inputs_.purpose == Purpose::train;

  // On the CPU the same cores do either, and the host needs no copy. Any other share takes the same memory as
  // a half.
  plan.offload.host_update_share =
      job_.offload.host_updates.value_or(inputs_.device.info().shares_host_memory ? 1 : 0.5);
  plan.offload.gradient_dtype = job_.offload.gradient_dtype;
  plan.offload = leanest_offload(plan, rank_, choice.tiers);
  return result;
}

TierBytes PlanSearch::measure(CompiledPlan& candidate, const MemoryBudget& budget) const {
  TierBytes bytes = estimate_footprint(candidate.seat()).total();
  if (!budget.shortfall(bytes).empty()) return bytes;
  candidate.plan.scratch_bytes = kernel_scratch_bytes(inputs_.device, inputs_.own_model, candidate.shape,
                                                      inputs_.purpose == Purpose::train);
  bytes[static_cast<int>(Tier::device)] += round_up(candidate.plan.scratch_bytes, kArenaAlignmentBytes);
  return bytes;
}

bool PlanSearch::fits(const Choice& choice, const MemoryBudget& budget) const {
  CompiledPlan candidate = draft(choice);
  return budget.shortfall(state_bytes(candidate.seat())).empty() &&
         budget.shortfall(measure(candidate, budget)).empty();
}

int PlanSearch::tie_period(int64_t micro_batch) const {
  const int64_t count = kTiePeriodTokens / (micro_batch * job_.data.sequence_length.value());
  return static_cast<int>(std::bit_floor<uint64_t>(std::clamp<int64_t>(count, 1, kLongestTiePeriod)));
}

BatchShape PlanSearch::shape_for(int64_t micro_batch) const {
  const int64_t length = job_.data.sequence_length.value();
  BatchShape shape = {.tokens = round_up(micro_batch * length, token_multiple_),
                      .token_multiple = token_multiple_,
                      .sequence_length = length,
                      .dtype = job_.train.precision.value()};
  const int64_t affordable =
      smallest_device_bytes_ / 32 / (inputs_.whole_model.vocabulary_size * size_of(shape.dtype));
  const int64_t most = inputs_.purpose == Purpose::predict
                           ? 1
                           : std::clamp<int64_t>(affordable, 1, good_sizes(inputs_.device).logit_tokens);
  shape.logit_tokens = round_up(divide_up(shape.tokens, divide_up(shape.tokens, most)), kTokenMultiple);
  return shape;
}

}  // namespace strata
