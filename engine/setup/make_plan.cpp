#include "engine/setup/make_plan.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>

#include "core/error.h"
#include "core/text.h"
#include "engine/run/batch_layout.h"
#include "engine/setup/batch_sizes.h"
#include "engine/setup/kernel_scratch.h"
#include "engine/setup/memory_budget.h"
#include "models/build_model.h"
#include "parallel/compile.h"
#include "parallel/verifier/verify.h"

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

constexpr std::string_view kRecomputeNames[] = {"none", "selective", "full"};

struct Choice {
  int64_t micro_batch = 1;
  int wave = 1;
  Order order = Order::one_f_one_b;
  Recompute recompute = Recompute::none;
};

// All ranks try the same choices together.
class Search {
 public:
  Search(const PlanInputs& inputs, Ranks& ranks)
      : inputs_(inputs),
        job_(inputs.job),
        rank_(ranks.rank()),
        sizes_(inputs.device.info().shares_host_memory ? kCpuSizes : kGpuSizes) {
    const std::vector<int64_t> totals = ranks.share(inputs.device.info().total_bytes);
    smallest_device_bytes_ = *std::min_element(totals.begin(), totals.end());
    for (const Stage& stage : inputs.layout.stages) {
      token_multiple_ = std::lcm(token_multiple_, kTokenMultiple * stage.tensor);
      if (!models_.contains(stage.tensor))
        models_.emplace(stage.tensor,
                        split_model(inputs.whole_model, {0, stage.tensor, inputs.layout.splits_sequence}));
    }
  }

  std::vector<int64_t> micro_batches() const {
    return micro_batch_sizes(job_, inputs_.layout, sizes_.micro_batch_tokens);
  }

  std::vector<int> waves(int64_t micro_batch) const { return wave_sizes(job_, inputs_.layout, micro_batch); }

  // One that fills the pipeline, and whose compute is long enough to hide a layer's traffic.
  int64_t good_wave(int64_t micro_batch) const {
    const int64_t hiding = sizes_.micro_batch_tokens / (micro_batch * job_.data.sequence_length.value());
    return std::min<int64_t>(waves(micro_batch).front(),
                             std::max<int64_t>(inputs_.layout.stage_count(), hiding));
  }

  bool micro_batch_of_one_is_allowed() const { return within_step_limit(job_, inputs_.layout, 1); }

  // Fastest first. Zero-bubble order keeps a stage's activations until its weight gradients, which would undo
  // recomputation.
  std::vector<Order> orders() const {
    const Layout& layout = inputs_.layout;
    const bool is_open =
        !job_.parallel.schedule && layout.stage_count() > 1 && layout.order == Order::one_f_one_b;
    if (is_open && recomputations().front() == Recompute::none) return {Order::zero_bubble, layout.order};
    return {layout.order};
  }

  // Fastest first.
  std::vector<Recompute> recomputations() const {
    if (inputs_.purpose != Purpose::train) return {Recompute::none};
    if (job_.offload.recompute) return {*job_.offload.recompute};
    return {Recompute::none, Recompute::selective, Recompute::full};
  }

  // Without scratch and programs.
  CompiledPlan draft(const Choice& choice) const {
    CompiledPlan result = {.shape = shape_for(choice.micro_batch),
                           .micro_batch = choice.micro_batch,
                           .recompute = choice.recompute,
                           .rank = rank_};
    Plan& plan = result.plan;
    plan = {.purpose = inputs_.purpose, .layout = inputs_.layout, .dtype = result.shape.dtype};
    plan.layout.wave = choice.wave;
    plan.layout.order = choice.order;
    for (const Stage& stage : plan.layout.stages)
      plan.models.push_back(models_.at(stage.tensor).cost(result.shape));
    plan.micro_batches = static_cast<int>(micro_batch_count(job_, plan.layout, choice.micro_batch));
    plan.recompute.assign(plan.unit_count(), choice.recompute);
    plan.batch_bytes = BatchLayout(result.shape).bytes();
    for (const ParameterGroup& group : inputs_.whole_model.groups)
      plan.transfer_bytes =
          std::clamp(group.elements() * size_of(DType::f32), plan.transfer_bytes, kTransferBytes);
    return result;
  }

  // As MemoryBudget::shortfall. Asks the device for its scratch, which can be slow, only if all else fits.
  std::string shortfall(CompiledPlan& candidate, const MemoryBudget& budget) const {
    TierBytes bytes = estimate(candidate);
    if (std::string lines = budget.shortfall(bytes); !lines.empty()) return lines;
    candidate.plan.scratch_bytes = kernel_scratch_bytes(inputs_.device, inputs_.own_model, candidate.shape,
                                                        inputs_.purpose == Purpose::train);
    bytes[static_cast<int>(Tier::device)] += round_up(candidate.plan.scratch_bytes, kArenaAlignmentBytes);
    return budget.shortfall(bytes);
  }

  bool fits(const Choice& choice, const MemoryBudget& budget) const {
    CompiledPlan candidate = draft(choice);
    return shortfall(candidate, budget).empty();
  }

 private:
  BatchShape shape_for(int64_t micro_batch) const {
    const int64_t length = job_.data.sequence_length.value();
    BatchShape shape = {.tokens = round_up(micro_batch * length, token_multiple_),
                        .token_multiple = token_multiple_,
                        .sequence_length = length,
                        .dtype = job_.train.precision.value()};
    const int64_t affordable =
        smallest_device_bytes_ / 32 / (inputs_.whole_model.vocabulary_size * size_of(shape.dtype));
    const int64_t most =
        inputs_.purpose == Purpose::predict ? 1 : std::clamp<int64_t>(affordable, 1, sizes_.logit_tokens);
    shape.logit_tokens = round_up(divide_up(shape.tokens, divide_up(shape.tokens, most)), kTokenMultiple);
    return shape;
  }

  // On one rank without waves, further micro-batches reuse the device memory of the first few, and only add a
  // buffer on the host.
  TierBytes estimate(const CompiledPlan& candidate) const {
    Plan plan = candidate.plan;
    if (plan.layout.rank_count() == 1 && plan.layout.wave == 1)
      plan.micro_batches = std::min(plan.micro_batches, 4);
    TierBytes bytes = memory_needed({plan, rank_});
    bytes[static_cast<int>(Tier::host)] += (candidate.plan.micro_batches - plan.micro_batches) *
                                           round_up(plan.batch_bytes, kArenaAlignmentBytes);
    return bytes;
  }

  const PlanInputs& inputs_;
  const Job& job_;
  int rank_;
  GoodSizes sizes_;
  int64_t smallest_device_bytes_ = 0;
  int64_t token_multiple_ = kTokenMultiple;
  std::map<int, Model> models_;  // by tensor degree
};

// The first of `values` with which the choice fits, or else the last.
template <typename Value>
void settle(Choice& choice, Value Choice::*member, const std::vector<Value>& values, const Search& search,
            const MemoryBudget& budget) {
  for (const Value& value : values) {
    choice.*member = value;
    if (&value == &values.back() || search.fits(choice, budget)) return;
  }
}

// The largest that fits with the least recomputation that allows a good one.
int choose_wave(Choice choice, const Search& search, const MemoryBudget& budget) {
  const std::vector<int> sizes = search.waves(choice.micro_batch);
  for (const Recompute recompute : search.recomputations()) {
    choice.recompute = recompute;
    settle(choice, &Choice::wave, sizes, search, budget);
    if (sizes.size() == 1 ||
        (choice.wave >= search.good_wave(choice.micro_batch) && search.fits(choice, budget)))
      break;
  }
  return choice.wave;
}

[[noreturn]] void refuse(const Search& search, const Choice& choice, const std::string& shortfall,
                         const MemoryBudget& budget) {
  const std::string advice =
      search.micro_batch_of_one_is_allowed() &&
              search.fits({.order = choice.order, .recompute = Recompute::full}, budget)
          ? fmt::format("It fits with train.micro_batch=1{} and offload.recompute=full.",
                        choice.wave > 1 ? ", parallel.wave=1" : "")
          : "Use a shorter data.sequence_length, a smaller model, more memory, or more ranks with "
            "parallel.zero=3.";
  throw Shared<InputError>("The job does not fit in memory, at a micro-batch of {}.\n{}{}",
                           count_of(choice.micro_batch, "sequence"), shortfall, advice);
}

void verify_on_all(const CompiledPlan& compiled, Ranks& ranks) {
  const Outline own = ranks.together([&] {
    verify(compiled.programs, compiled.seat());
    return outline_of(compiled.programs, compiled.seat());
  });
  std::vector<Outline> outlines;
  for (std::string& bytes :
       ranks.group().gather({reinterpret_cast<const char*>(own.data()), own.size() * sizeof(Meeting)})) {
    Outline& outline = outlines.emplace_back(bytes.size() / sizeof(Meeting));
    std::copy(bytes.begin(), bytes.end(), reinterpret_cast<char*>(outline.data()));
    bytes = std::string();
  }
  ranks.together([&] {
    if (ranks.is_first()) verify_meetings(outlines, compiled.plan);
  });
}

}  // namespace

// A smaller micro-batch costs less speed than recomputation does.
CompiledPlan make_plan(const PlanInputs& inputs, Ranks& ranks) {
  const Job& job = inputs.job;
  const Search search(inputs, ranks);
  const MemoryBudget totals = MemoryBudget::of_totals(job, inputs.device.info(), ranks);
  const MemoryBudget budget = MemoryBudget::of_free(job, inputs.device.info(), ranks);

  Choice choice = {.order = inputs.layout.order, .recompute = search.recomputations().front()};
  std::vector<int64_t> sizes = search.micro_batches();
  ranks.together([&] { check_micro_batch(job, inputs.layout, sizes.front()); });
  std::erase_if(sizes, [&](int64_t size) { return !within_step_limit(job, inputs.layout, size); });
  if (job.parallel.wave) choice.wave = search.waves(sizes.back()).front();
  settle(choice, &Choice::micro_batch, sizes, search, totals);
  choice.wave = choose_wave(choice, search, totals);
  settle(choice, &Choice::order, search.orders(), search, totals);
  settle(choice, &Choice::recompute, search.recomputations(), search, budget);

  CompiledPlan chosen = search.draft(choice);
  if (const std::string lines = search.shortfall(chosen, budget); !lines.empty())
    refuse(search, choice, lines, budget);
  chosen.plan.budget_bytes = budget.tier_bytes();
  chosen.programs = compile(chosen.seat());
  if (const std::string lines = budget.shortfall(arena_bytes(chosen.programs)); !lines.empty())
    throw Shared<InputError>("The job does not fit in memory.\n{}Use a smaller train.micro_batch.", lines);
  mention_idle_ranks(job, chosen.plan.layout, choice.micro_batch, ranks.reporter());
  verify_on_all(chosen, ranks);
  return chosen;
}

std::string CompiledPlan::describe() const {
  return fmt::format("{}, {} x {} of {} tokens a step, recompute {}", name_of(shape.dtype),
                     plan.micro_batches, count_of(micro_batch, "sequence"), shape.sequence_length,
                     kRecomputeNames[static_cast<int>(recompute)]);
}

std::string CompiledPlan::describe_memory() const {
  const TierBytes arenas = arena_bytes(programs);
  int64_t weights = 0, gradients = 0, optimizer = 0;
  for (const Buffer& buffer : programs.front().buffers) {
    if (!buffer.persistent) continue;
    if (buffer.role == Role::weights) weights += buffer.bytes;
    if (buffer.role == Role::gradient) gradients += buffer.bytes;
    if (buffer.role == Role::master || buffer.role == Role::first_moment ||
        buffer.role == Role::second_moment)
      optimizer += buffer.bytes;
  }
  const int64_t all = arenas[0] + arenas[1];
  const std::string training =
      plan.purpose != Purpose::train
          ? ""
          : fmt::format("gradients {}, optimizer {}, ", format_bytes(gradients), format_bytes(optimizer));
  return fmt::format("{}: weights {}, {}activations and workspace {}", format_bytes(all),
                     format_bytes(weights), training, format_bytes(all - weights - gradients - optimizer));
}

}  // namespace strata
