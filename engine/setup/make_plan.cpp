#include "engine/setup/make_plan.h"

#include <algorithm>
#include <optional>

#include "core/error.h"
#include "core/text.h"
#include "engine/run/batch_layout.h"
#include "engine/setup/kernel_scratch.h"
#include "engine/setup/memory_budget.h"
#include "engine/setup/open_device.h"
#include "parallel/compile.h"
#include "parallel/verifier/verify.h"

namespace strata {
namespace {

constexpr int64_t kMaxMicroBatchTokens = int64_t{1} << 24;
constexpr int64_t kMaxUnitVisits = int64_t{1} << 18;   // micro-batches times units, in one step
constexpr int64_t kTransferBytes = int64_t{16} << 20;  // holds at least a row of any matrix

// Beyond these, products get no faster.
struct GoodSizes {
  int64_t micro_batch_tokens;
  int64_t logit_tokens;
};
constexpr GoodSizes kCpuSizes = {2048, 1024};
constexpr GoodSizes kGpuSizes = {16384, 8192};

constexpr std::string_view kRecomputeNames[] = {"none", "selective", "full"};

class Search {
 public:
  Search(const Job& job, Purpose purpose, const Model& model, Device& device)
      : job_(job),
        purpose_(purpose),
        model_(model),
        device_(device),
        length_(job.data.sequence_length.value()),
        sizes_(device.info().shares_host_memory ? kCpuSizes : kGpuSizes) {}

  // Largest first. Each splits the batch as evenly as it can.
  std::vector<int64_t> micro_batches() const {
    const int64_t batch = job_.train.global_batch;
    if (job_.train.micro_batch) return {std::min(*job_.train.micro_batch, batch)};
    std::vector<int64_t> sizes;
    for (int64_t most = std::clamp<int64_t>(sizes_.micro_batch_tokens / length_, 1, batch); most > 0;
         most = sizes.back() / 2) {
      sizes.push_back(divide_up(batch, divide_up(batch, most)));
    }
    return sizes;
  }

  // Fastest first.
  std::vector<Recompute> recomputations() const {
    if (purpose_ != Purpose::train) return {Recompute::none};
    if (job_.offload.recompute) return {*job_.offload.recompute};
    return {Recompute::none, Recompute::selective, Recompute::full};
  }

  // Without scratch and programs.
  CompiledPlan draft(int64_t micro_batch, Recompute recompute) const {
    CompiledPlan result = {.micro_batch = micro_batch, .recompute = recompute};
    BatchShape& shape = result.shape;
    shape = {.tokens = round_up(micro_batch * length_, kTokenMultiple),
             .sequence_length = length_,
             .dtype = working_dtype(job_, device_)};
    const int64_t affordable =
        device_.info().total_bytes / 32 / (model_.vocabulary_size * size_of(shape.dtype));
    const int64_t most =
        purpose_ == Purpose::predict ? 1 : std::clamp<int64_t>(affordable, 1, sizes_.logit_tokens);
    shape.logit_tokens = round_up(divide_up(shape.tokens, divide_up(shape.tokens, most)), kTokenMultiple);

    Plan& plan = result.plan;
    plan = {.purpose = purpose_, .model = model_.cost(shape), .dtype = shape.dtype};
    plan.micro_batches =
        static_cast<int>(std::min(divide_up(job_.train.global_batch, micro_batch), kMaxUnitVisits));
    plan.recompute.assign(plan.model.units.size(), recompute);
    plan.batch_bytes = BatchLayout(shape).bytes();
    const int64_t largest =
        *std::max_element(plan.model.group_elements.begin(), plan.model.group_elements.end());
    plan.transfer_bytes = std::min(largest * size_of(DType::f32), kTransferBytes);
    return result;
  }

  // Asks the device for its scratch, which can be slow, only if all else fits.
  bool fits(CompiledPlan& candidate, const MemoryBudget& budget) const {
    if (!budget.holds(estimate(candidate))) return false;
    candidate.plan.scratch_bytes =
        kernel_scratch_bytes(device_, model_, candidate.shape, purpose_ == Purpose::train);
    return budget.holds(estimate(candidate));
  }

  // The first that fits of the recomputations, at this micro-batch.
  std::optional<CompiledPlan> first_fit(int64_t micro_batch, const MemoryBudget& budget) const {
    for (const Recompute recompute : recomputations()) {
      CompiledPlan candidate = draft(micro_batch, recompute);
      if (fits(candidate, budget)) return candidate;
    }
    return {};
  }

  // Further micro-batches reuse the device memory of the first few, and only add a buffer on the host.
  static TierBytes estimate(const CompiledPlan& candidate) {
    Plan plan = candidate.plan;
    plan.micro_batches = std::min(plan.micro_batches, 4);
    TierBytes bytes = memory_needed(plan);
    bytes[static_cast<int>(Tier::host)] +=
        (candidate.plan.micro_batches - plan.micro_batches) * round_up(plan.batch_bytes, 4096);
    return bytes;
  }

 private:
  const Job& job_;
  Purpose purpose_;
  const Model& model_;
  Device& device_;
  int64_t length_;
  GoodSizes sizes_;
};

// A smaller micro-batch costs less speed than recomputation does.
int64_t choose_micro_batch(const Search& search, const MemoryBudget& budget) {
  const std::vector<int64_t> sizes = search.micro_batches();
  for (size_t i = 0; i + 1 < sizes.size(); ++i) {
    CompiledPlan candidate = search.draft(sizes[i], search.recomputations().front());
    if (search.fits(candidate, budget)) return sizes[i];
  }
  return sizes.back();
}

void check_limits(const Job& job, const Model& model, int64_t micro_batch) {
  if (micro_batch > kMaxMicroBatchTokens / job.data.sequence_length.value()) {
    throw InputError("{}: {} sequences of {} tokens are past the limit of {} tokens in a micro-batch.",
                     job.locate("train.micro_batch"), micro_batch, job.data.sequence_length.value(),
                     kMaxMicroBatchTokens);
  }
  const int64_t most = kMaxUnitVisits / static_cast<int64_t>(model.units.size());
  if (divide_up(job.train.global_batch, micro_batch) > most) {
    throw InputError(
        "{} is {}, which takes more micro-batches of {} than this model's limit of {} in a step. Lower it, "
        "or raise train.micro_batch.",
        job.locate("train.global_batch"), job.train.global_batch, micro_batch, most);
  }
}

[[noreturn]] void refuse(const Search& search, int64_t micro_batch, const MemoryBudget& budget) {
  CompiledPlan tried = search.draft(micro_batch, search.recomputations().back());
  search.fits(tried, budget);
  CompiledPlan leanest = search.draft(1, Recompute::full);
  const char* advice = search.fits(leanest, budget)
                           ? "It fits with train.micro_batch=1 and offload.recompute=full."
                           : "Use a shorter data.sequence_length, a smaller model or more memory.";
  throw InputError("The job does not fit in memory, at a micro-batch of {}.\n{}{}",
                   count_of(micro_batch, "sequence"), budget.describe_shortfall(Search::estimate(tried)),
                   advice);
}

}  // namespace

CompiledPlan make_plan(const Job& job, Purpose purpose, const Model& model, Device& device) {
  const Search search(job, purpose, model, device);
  check_limits(job, model, search.micro_batches().front());
  const int64_t micro_batch = choose_micro_batch(search, MemoryBudget::of_totals(job, device.info()));
  check_limits(job, model, micro_batch);

  const MemoryBudget budget = MemoryBudget::of_free(job, device.info());
  std::optional<CompiledPlan> chosen = search.first_fit(micro_batch, budget);
  if (!chosen) refuse(search, micro_batch, budget);
  chosen->plan.budget_bytes = budget.tier_bytes();
  chosen->programs = compile(chosen->plan);
  if (const TierBytes needed = arena_bytes(chosen->programs); !budget.holds(needed)) {
    throw InputError("The job does not fit in memory.\n{}Use a smaller train.micro_batch.",
                     budget.describe_shortfall(needed));
  }
  verify(chosen->programs, chosen->plan);
  return *std::move(chosen);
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
