#include "planner/plan_job.h"

#include <malloc.h>

#include "core/cpu/cpu_device.h"
#include "models/dry_run.h"
#include "parallel/verifier/verify.h"
#include "planner/compile.h"
#include "planner/first_fit.h"
#include "planner/keys/batch_sizes.h"
#include "planner/keys/make_layout.h"
#include "planner/memory/footprint.h"

namespace strata::planner {
namespace {

constexpr double kEffortOnCpus = 0.125;       // whose jobs are small
constexpr double kStepShareOfProducts = 0.8;  // a step runs at about this part of its products' speed

constexpr char kFound = 'p', kRefused = 'r';

bool is_quick(const Problem& problem) {
  if (problem.is_small() && problem.uses_all_cards) return true;
  return !problem.leaves_layout() && Survey().fits(problem, usual_choice(problem));
}

// Whether the job has one layout, and that lacks memory however its tiers are filled.
bool is_hopeless(const Problem& problem) {
  if (problem.leaves_layout()) return false;
  const Choice leanest = leanest_choice(problem, usual_choice(problem));
  return !Survey().usage(problem, leanest, Survey::Extent::state).fits() ||
         Survey().lacks_device(problem, leanest);
}

// A search that has found nothing has not tried everything. The quick strategy ends with the plan that takes
// least memory.
Choice leanest_that_fits(const Problem& problem, const std::vector<Outcome>& near_misses) {
  Choice choice =
      first_fit(problem, near_misses.empty() ? usual_choice(problem) : near_misses.front().choice);
  if (Survey().fits(problem, choice)) return choice;
  // The nearest miss changes with the budgets, so those that a refusal names must be for a layout that does
  // not.
  const bool has_budgets = problem.job.memory.device || problem.job.memory.host;
  if (has_budgets && !near_misses.empty() && problem.uses_all_cards && problem.leaves_layout() &&
      problem.sequences >= std::ssize(problem.workers))
    return leanest_that_fits(problem, {});
  refuse(problem, choice, Survey());
}

// A simulation fills the tiers roughly, so on memory it does not overrule a survey.
Outcome timed(const Choice& choice, const Problem& problem) {
  Outcome outcome = try_choice(choice, problem, {.threads = usable_cores()});
  if (!outcome.fits() && !outcome.usage.is_short_of(Tier::nvme))
    outcome.usage = Survey().usage(problem, choice, Survey::Extent::with_scratch);
  return outcome;
}

offload::Rates rates_of(const Worker& worker, const Plan& plan) {
  const Card& card = *worker.card;
  const auto cards = static_cast<double>(worker.group->cards.size());
  return {.flops = kStepShareOfProducts * arithmetic_of(card, plan.dtype).products,
          .link_bytes = card.is_cpu() ? card.memory_rate / 2 : card.pcie_rate,
          .read_bytes = worker.group->nvme.read_rate / cards,
          .write_bytes = worker.group->nvme.write_rate / cards,
          .host_update_elements = worker.group->host_rate / cards / (7 * sizeof(float))};
}

void verify_on_all(const CompiledPlan& compiled, Ranks& ranks) {
  CommTrace own;
  const std::string summary = ranks.group().reduce(ranks.together([&] {
    const RankPlan rank_plan = compiled.rank_plan();
    verify(compiled.programs, rank_plan);
    own = comm_trace_of(compiled.programs, rank_plan);
    return summarize_communication(own, rank_plan);
  }),
                                                   join_summaries);
  if (ranks.of_first(ranks.is_first() && proves_communication(summary))) return;
  // The replay decides, and can name a fault.
  std::vector<CommTrace> traces;
  for (std::string& bytes : ranks.group().gather(pack(own)))
    traces.push_back(unpack<CommEvent>(std::exchange(bytes, {})));
  ranks.together([&] {
    if (ranks.is_first()) verify_communication(traces, compiled.plan);
  });
}

}  // namespace

Findings plan_job(const Problem& problem) {
  // A cluster file's user may ask for the time of one plan, even if it does not fit.
  const bool must_fit = problem.is_started || !problem.is_settled();
  Choice choice;
  if (must_fit && is_quick(problem)) {
    choice = problem.is_small() ? leanest_that_fits(problem, {}) : usual_choice(problem);
  } else if (must_fit && is_hopeless(problem)) {
    choice = leanest_that_fits(problem, {});
  } else {
    const double effort = problem.on_cpus ? kEffortOnCpus : 1;
    Findings found = search(problem, {.threads = usable_cores(), .effort = effort, .must_fit = must_fit});
    if (!found.plans.empty()) return found;
    choice = leanest_that_fits(problem, found.near_misses);
  }
  if (problem.is_started) return {.plans = {{choice}}};
  const Outcome outcome = timed(choice, problem);
  if (must_fit && !outcome.fits()) refuse(problem, choice, outcome.usage, "");
  return {.plans = {outcome}};
}

PlannedJob::PlannedJob(const Job& job, const Model& model, const OptimizerState& optimizer, Purpose purpose,
                       Machines& machines, Device& device)
    : machines_(machines) {
  Ranks& ranks = machines.ranks();
  const bool needs_rates = ranks.together([&] {
    problem_ = std::make_unique<Problem>(Request{job, model, optimizer, purpose, true}, machines.sizes());
    // All ranks refuse faulty keys alike, so that the message names no rank.
    if (!problem_->leaves_layout() || problem_->is_small()) usual_choice(*problem_);
    return ranks.is_first() && !is_quick(*problem_);
  });
  if (ranks.of_first(needs_rates ? 1 : 0) != 0) use_rates(device);
  // The others get the plan, or else the message of DoesNotFit.
  const std::string own = ranks.together([&]() -> std::string {
    if (!ranks.is_first()) return "";
    try {
      findings_ = plan_job(*problem_);
      return kFound + choice().to_bytes();
    } catch (const DoesNotFit& error) {
      return kRefused + std::string(error.what());
    }
  });
  const std::string answer = ranks.group().from_first(own);
  if (answer.front() == kRefused) throw DoesNotFit("{}", answer.substr(1));
  if (!ranks.is_first()) findings_.plans = {{Choice::from_bytes(answer.substr(1))}};
}

void PlannedJob::use_rates(Device& device) {
  if (problem_->cluster.has_rates) return;
  problem_ = std::make_unique<Problem>(
      Request{problem_->job, problem_->model, problem_->optimizer, problem_->purpose, true},
      machines_.profile(device));
}

void PlannedJob::simulate(Device& device) {
  use_rates(device);
  machines_.ranks().together([&] {
    if (machines_.ranks().is_first() && findings_.plans.front().prediction.memory.empty())
      findings_.plans.front() = timed(choice(), *problem_);
  });
}

Survey PlannedJob::survey_free(Device& device, int64_t held_bytes, int64_t communicator_bytes) const {
  Ranks& ranks = machines_.ranks();
  malloc_trim(0);  // or the search's memory would stay with the process
  const RankLimits own = RankLimits::of_free(machines_.sizes().workers()[ranks.rank()],
                                             free_for_arenas(device, communicator_bytes), held_bytes);
  return {{.ranks = {own}, .running = &ranks}, device};
}

bool PlannedJob::fits_now(Device& device, int64_t held_bytes) const {
  const int rank = machines_.ranks().rank();
  const int64_t expected = problem_->communicators(choice())[rank].bytes(*problem_->workers[rank].card);
  return give_way(*problem_, choice(), survey_free(device, held_bytes, expected)).has_value();
}

CompiledPlan PlannedJob::compile(const Model& share, Device& device, int64_t held_bytes,
                                 int64_t communicator_bytes) {
  Ranks& ranks = machines_.ranks();
  const int rank = ranks.rank();
  const Survey survey = survey_free(device, held_bytes, communicator_bytes);
  const MemoryLimits limits = survey.limits(*problem_, choice());
  const std::optional<Choice> fitting = give_way(*problem_, choice(), survey);
  if (!fitting) refuse(*problem_, choice(), survey);
  if (fitting->settings.recompute != choice().settings.recompute ||
      fitting->spared_blocks() != choice().spared_blocks() ||
      fitting->settings.offloading > choice().settings.offloading)
    findings_.plans = {{*fitting}};

  const offload::TierWishes tiers = problem_->tiers_for(fitting->settings);
  if (tiers != offload::kResident && !problem_->is_small()) use_rates(device);
  const Problem& problem = *problem_;
  CompiledPlan compiled = problem.draft(*fitting);
  Plan& plan = compiled.plan;
  compiled.rank = rank;
  const bool trains = plan.purpose == Purpose::train;
  plan.scratch_bytes = models::most_scratch_bytes(share, compiled.shape, trains, device);
  declare_collectives(plan.models[compiled.rank_plan().stage_number()], share, compiled.shape, trains);
  plan.budget_bytes = limits.ranks.front().allowed;
  const int64_t other_bytes = problem.other_host_bytes(compiled.rank_plan());
  if (tiers != offload::kResident) {
    if (problem.cluster.has_rates) compiled.rates = rates_of(problem.workers[rank], plan);
    plan.offload.host_update_share = problem.host_update_share(problem.workers[rank]);
    offload::MemoryLimit limit =
        limits.share_of(0, survey.footprints(problem, *fitting, Survey::Extent::with_scratch));
    limit.host_bytes -= other_bytes;
    plan.offload = offload::fill_tiers(plan, rank, tiers, limit, safe_footprint);
  }

  compiled.programs = planner::compile(compiled.rank_plan());
  TierBytes taken = footprint_of(compiled.programs, rank).total();
  taken[kOnHost] += other_bytes;
  if (const Usage usage = limits.fullest({&taken, 1}); !usage.fits())
    refuse(problem, *fitting, usage, usage.is_short_of(Tier::nvme) ? "" : "Use a smaller train.micro_batch.");
  mention_idle_keys(problem.job, plan.layout, ranks.reporter());
  mention_idle_ranks(problem.job, plan.layout, compiled.micro_batch, ranks.reporter());
  mention_idle_rotation(plan, ranks.reporter());
  verify_on_all(compiled, ranks);
  malloc_trim(0);
  return compiled;
}

}  // namespace strata::planner
