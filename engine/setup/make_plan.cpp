#include "engine/setup/make_plan.h"

#include <malloc.h>

#include <algorithm>

#include "checkpoint/levels.h"
#include "core/error.h"
#include "core/text.h"
#include "engine/setup/batch_sizes.h"
#include "engine/setup/make_layout.h"
#include "engine/setup/rates.h"
#include "engine/setup/round_robin.h"
#include "parallel/compile.h"
#include "parallel/footprint.h"
#include "parallel/verifier/verify.h"

namespace strata {
namespace {

constexpr TierWishes kResident = {Tier::device, Tier::device, Tier::device, Tier::device};

// What may leave the device, from least to most: only what the job says, optimizer state too, and everything.
std::vector<TierWishes> concessions(const Job& job) {
  Job::Offload keys = job.offload;
  if (job.parallel.schedule == Order::round_robin) keys.parameters = Tier::host;
  const auto or_device = [](const Auto<Tier>& tier) { return tier.value_or(Tier::device); };
  std::vector<TierWishes> all = {
      {or_device(keys.parameters), or_device(keys.gradients), or_device(keys.optimizer),
       or_device(keys.activations)},
      {or_device(keys.parameters), or_device(keys.gradients), keys.optimizer, or_device(keys.activations)},
      {keys.parameters, keys.gradients, keys.optimizer, keys.activations}};
  all.erase(std::unique(all.begin(), all.end()), all.end());
  return all;
}

// Whether state travels for each visit of a unit.
bool streams(const TierWishes& tiers) {
  return tiers.weights != Tier::device || tiers.gradients != Tier::device;
}

Layout layout_for(const PlanInputs& inputs, const TierWishes& tiers, Ranks& ranks) {
  if (!streams(tiers) || inputs.job.parallel.schedule) return inputs.layout;
  Job job = inputs.job;
  job.parallel.schedule = Order::layer_major;
  return ranks.together([&] { return make_layout(job, inputs.whole_model, ranks.size()); });
}

// The first of `values` with which the choice fits, or else the last.
template <typename Value>
void settle(Choice& choice, Value Choice::*member, const std::vector<Value>& values, const PlanSearch& search,
            const MemoryBudget& budget) {
  for (const Value& value : values) {
    choice.*member = value;
    if (&value == &values.back() || search.fits(choice, budget)) return;
  }
}

// The largest that fits with the least recomputation that allows a good one.
int choose_wave(Choice choice, const PlanSearch& search, const MemoryBudget& budget) {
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

// A smaller micro-batch costs less speed than recomputation does.
Choice choose_for_resident_weights(const Job& job, Choice choice, const PlanSearch& search,
                                   const MemoryBudget& budget) {
  choice.recompute =
      choice.tiers.activations ? search.recomputations().front() : search.recomputations().back();
  if (job.parallel.wave) choice.wave = search.waves(search.micro_batches().back()).front();
  settle(choice, &Choice::micro_batch, search.micro_batches(), search, budget);
  choice.wave = choose_wave(choice, search, budget);
  settle(choice, &Choice::order, search.orders(), search, budget);
  return choice;
}

// Traffic grows with the number of waves, so a long wave comes before all else but a much smaller
// micro-batch.
Choice choose_for_streaming(Choice choice, const PlanSearch& search, const MemoryBudget& budget) {
  choice.recompute = search.recomputations().back();
  choice.micro_batch = search.micro_batches().back();
  choice.wave = search.waves(choice.micro_batch).back();
  if (!search.fits(choice, budget)) return choice;

  std::vector<Choice> fitting;
  for (const int64_t size : search.micro_batches()) {
    choice.micro_batch = size;
    const std::vector<int> waves = search.waves(size);
    choice.wave = waves.back();
    if (!search.fits(choice, budget)) continue;
    settle(choice, &Choice::wave, waves, search, budget);
    fitting.push_back(choice);
    if (choice.wave == waves.front() || fitting.size() == 3) break;
  }
  const auto tokens = [](const Choice& each) { return each.micro_batch * each.wave; };
  return std::ranges::max(fitting, {}, tokens);
}

// Takes the least recomputation that fits. Activations spill by themselves only with the most, which keeps
// least.
bool settle_recomputation(Choice& choice, const TierWishes& tiers, const PlanSearch& search,
                          const MemoryBudget& budget) {
  const std::vector<Recompute> all = search.recomputations();
  return std::ranges::any_of(all, [&](Recompute recompute) {
    choice.recompute = recompute;
    choice.tiers = tiers;
    if (recompute != all.back()) choice.tiers.activations = tiers.activations.value_or(Tier::device);
    return search.fits(choice, budget);
  });
}

struct Settled {
  std::unique_ptr<PlanSearch> search;
  Choice choice;
  bool fits = false;
};

// What affects arithmetic follows from the first concession with which the job fits the machines' totals, or
// else from the last. Less free memory may then call for more recomputation, or a later concession.
Settled settle_all(const PlanInputs& inputs, const MemoryBudget& budget, Ranks& ranks) {
  const MemoryBudget totals = MemoryBudget::of_totals(inputs.job, inputs.device.info(), ranks);
  std::vector<TierWishes> left = concessions(inputs.job);
  Settled settled;
  for (;; left.erase(left.begin())) {
    const TierWishes tiers = left.front();
    settled.search = std::make_unique<PlanSearch>(inputs, layout_for(inputs, tiers, ranks), ranks);
    const PlanSearch& search = *settled.search;
    const Choice start = {.order = search.layout().order, .tiers = tiers};
    settled.choice = streams(tiers) ? choose_for_streaming(start, search, totals)
                                    : choose_for_resident_weights(inputs.job, start, search, totals);
    if (left.size() == 1 || settle_recomputation(settled.choice, tiers, search, totals)) break;
  }
  settled.fits = std::ranges::any_of(left, [&](const TierWishes& tiers) {
    return settle_recomputation(settled.choice, tiers, *settled.search, budget);
  });
  return settled;
}

// Tries giving up the job's own settings, one by one and then all.
std::string find_smaller_job(const PlanInputs& inputs, const MemoryBudget& budget, Ranks& ranks) {
  const std::pair<std::string_view, bool (*)(Job&)> changes[] = {
      {"offload.recompute=auto",
       [](Job& job) { return std::exchange(job.offload.recompute, {}).has_value(); }},
      {"train.micro_batch=auto",
       [](Job& job) { return std::exchange(job.train.micro_batch, {}).has_value(); }},
      {"parallel.wave=auto", [](Job& job) { return std::exchange(job.parallel.wave, {}).has_value(); }},
      {"offload.optimizer=auto",
       [](Job& job) { return std::exchange(job.offload.optimizer, {}).has_value(); }},
      {"offload.gradients=auto",
       [](Job& job) { return std::exchange(job.offload.gradients, {}).has_value(); }},
      {"offload.parameters=auto",
       [](Job& job) { return std::exchange(job.offload.parameters, {}).has_value(); }},
      {"offload.activations=auto",
       [](Job& job) { return std::exchange(job.offload.activations, {}).has_value(); }}};
  const auto fits = [&](const Job& job) {
    return settle_all({job, inputs.purpose, inputs.layout, inputs.whole_model, inputs.own_model,
                       inputs.device, inputs.store},
                      budget, ranks)
        .fits;
  };
  Job all_changed = inputs.job;
  std::string all_keys;
  for (const auto& [key, change] : changes) {
    if (Job job = inputs.job; change(job) && fits(job)) return std::string(key);
    if (change(all_changed)) all_keys += fmt::format("{}{}", all_keys.empty() ? "" : " ", key);
  }
  return !all_keys.empty() && fits(all_changed) ? all_keys : "";
}

// The last choice that was tried keeps the least in its arenas. But its program has actions for each chunk of
// each micro-batch, and can outweigh all that offloading saves.
std::pair<CompiledPlan, TierBytes> nearest_to_fitting(const PlanInputs& inputs, const Settled& settled,
                                                      const MemoryBudget& budget, Ranks& ranks) {
  Job unlimited = inputs.job;
  unlimited.memory = {};
  const MemoryBudget machine = MemoryBudget::of_free(unlimited, inputs.device.info(), ranks);
  std::optional<std::pair<CompiledPlan, TierBytes>> nearest;
  for (const TierWishes& tiers : concessions(inputs.job)) {
    for (const Recompute recompute : settled.search->recomputations()) {
      Choice choice = settled.choice;
      choice.recompute = recompute;
      choice.tiers = tiers;
      if (recompute != settled.choice.recompute)
        choice.tiers.activations = tiers.activations.value_or(Tier::device);
      CompiledPlan plan = settled.search->draft(choice);
      const TierBytes bytes = settled.search->measure(plan, machine);
      if (!nearest || budget.excess(bytes) <= budget.excess(nearest->second))
        nearest.emplace(std::move(plan), bytes);
    }
  }
  return std::move(nearest).value();
}

[[noreturn]] void refuse(const PlanInputs& inputs, const Settled& settled, const MemoryBudget& budget,
                         Ranks& ranks) {
  const auto [leanest, bytes] = nearest_to_fitting(inputs, settled, budget, ranks);
  const std::string smaller = find_smaller_job(inputs, budget, ranks), larger = budget.enough_for(bytes);
  const std::string advice = smaller.empty() && larger.empty()
                                 ? "Use a shorter data.sequence_length, a smaller model, more memory, or "
                                   "more ranks with parallel.tensor."
                                 : fmt::format("It fits with {}{}{}.", smaller,
                                               smaller.empty() || larger.empty() ? "" : ", or with ", larger);
  throw Shared<InputError>("The job does not fit in memory, at a micro-batch of {}.\n{}{}",
                           count_of(settled.choice.micro_batch, "sequence"), budget.shortfall(bytes),
                           (inputs.job.checkpoint.memory_every.is_on()
                                ? fmt::format("That counts {} for checkpoint.memory_every. ",
                                              format_bytes(shared_memory_bytes(inputs.job, leanest)))
                                : "") +
                               advice);
}

int64_t probe_bytes(const Plan& plan) {
  return std::min(8 * plan.offload.slot_bytes(), int64_t{64} << 20);
}

// An element that the device updates sends its gradient and its three states over the link.
void balance_updates(CompiledPlan& chosen, const PlanInputs& inputs) {
  const bool on_cpu = inputs.device.info().shares_host_memory;
  const int64_t side = on_cpu ? 1024 : 8192;
  time_device_and_host(chosen.rates, inputs.device, chosen.shape.dtype, std::min(chosen.shape.tokens, side),
                       std::min(inputs.whole_model.width, side), static_cast<int>(inputs.job.threads.value()),
                       probe_bytes(chosen.plan));
  if (on_cpu || inputs.job.offload.host_updates) return;
  const double host = chosen.rates.host_update_elements;
  const double device =
      chosen.rates.link_bytes / static_cast<double>(4 + 3 * size_of(chosen.plan.optimizer_dtype));
  chosen.plan.offload.host_update_share = host / (host + device);
}

void check_disk(const PlanInputs& inputs, int64_t bytes, MemoryBudget budget, Ranks& ranks) {
  if (bytes > 0) budget.limit_nvme(room_in(inputs.store.folders, inputs.store.system_calls));
  const std::string lines = budget.shortfall({0, 0, bytes});
  // Memory may be short even without arenas, and is refused elsewhere.
  if (lines.find("too little", lines.find("  nvme:")) == std::string::npos) return;
  std::string folders;
  for (const std::filesystem::path& folder : inputs.store.folders)
    folders += (folders.empty() ? "" : ", ") + quote(folder.string());
  ranks.together([&] {
    throw InputError(
        "The job does not fit on disk, with what memory cannot hold.\n{}Make room in {}, name a larger disk "
        "in "
        "offload.nvme_paths, or keep less with optimizer.state=bf16.",
        lines.substr(lines.find("  nvme:")), folders);
  });
}

// A search for a large model takes seconds, and this none.
void check_state_alone(const PlanInputs& inputs, const MemoryBudget& budget, Ranks& ranks) {
  const PlanSearch search(inputs, inputs.layout, ranks);
  const CompiledPlan lean = search.draft({.micro_batch = search.micro_batches().front(),
                                          .order = search.layout().order,
                                          .tiers = concessions(inputs.job).back()});
  const auto [device, host, nvme] = state_bytes(lean.seat());
  const Room room = budget.room_beyond({});
  const int64_t in_memory = std::max<int64_t>(room.host_bytes, 0) + (room.shared ? 0 : room.device_bytes);
  check_disk(inputs, std::clamp<int64_t>(device + host + nvme - in_memory, 0, nvme), budget, ranks);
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

int64_t shared_memory_bytes(const Job& job, const CompiledPlan& plan) {
  const bool is_used = plan.plan.takes_snapshots && job.checkpoint.memory_every.is_on();
  return is_used ? checkpoint::kGenerations * plan.seat().saved_bytes() : 0;
}

CompiledPlan make_plan(const PlanInputs& inputs, Ranks& ranks) {
  MemoryBudget budget = MemoryBudget::of_free(inputs.job, inputs.device.info(), ranks, inputs.held_bytes);
  if (inputs.purpose == Purpose::train && inputs.job.checkpoint.memory_every.is_on())
    budget.reserve_for_checkpoints(
        shared_memory_bytes(inputs.job, PlanSearch(inputs, inputs.layout, ranks).draft({})));
  check_state_alone(inputs, budget, ranks);
  const Settled settled = settle_all(inputs, budget, ranks);
  if (!settled.fits) refuse(inputs, settled, budget, ranks);

  CompiledPlan chosen = settled.search->draft(settled.choice);
  budget.reserve_for_checkpoints(shared_memory_bytes(inputs.job, chosen));
  const Room room = budget.room_beyond(settled.search->measure(chosen, budget));
  const bool offloads = settled.choice.tiers != kResident, trains = inputs.purpose == Purpose::train;
  if (offloads && trains) ranks.together([&] { balance_updates(chosen, inputs); });
  if (offloads) chosen.plan.offload = fill_tiers(chosen.plan, chosen.rank, settled.choice.tiers, room);
  chosen.programs = compile(chosen.seat());
  const TierBytes arenas = footprint_of(chosen.programs, chosen.rank).total();
  if (const std::string lines = budget.shortfall(arenas); !lines.empty())
    throw Shared<InputError>("The job does not fit in memory.\n{}Use a smaller train.micro_batch.", lines);
  check_disk(inputs, arenas[static_cast<int>(Tier::nvme)], budget, ranks);
  ranks.together([&] {
    if (trains && arenas[static_cast<int>(Tier::nvme)] > 0)
      time_disk(chosen.rates, inputs.device, inputs.store, probe_bytes(chosen.plan));
  });

  chosen.plan.budget_bytes = budget.tier_bytes();
  mention_idle_ranks(inputs.job, chosen.plan.layout, chosen.micro_batch, ranks.reporter());
  mention_idle_rotation(chosen.plan, ranks.reporter());
  verify_on_all(chosen, ranks);
  malloc_trim(0);  // or the search's memory would stay with the process
  return chosen;
}

}  // namespace strata
