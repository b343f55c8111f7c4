#include "engine/setup/summary.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "checkpoint/levels.h"
#include "core/text.h"
#include "models/dry_run.h"
#include "planner/keys/make_layout.h"
#include "planner/memory/limits.h"

namespace strata::engine {
namespace {

using Counts = std::array<int, kTierCount>;  // of groups or units

struct Homes {
  Counts weights = {}, gradients = {}, optimizer = {}, activations = {};
};

Homes count_homes(const planner::CompiledPlan& compiled) {
  const RankPlan rank_plan = compiled.rank_plan();
  const Plan& plan = compiled.plan;
  Homes homes;
  for (int group = 0; group < plan.group_count(); ++group) {
    if (rank_plan.placement(group).elements == 0 || rank_plan.model().groups[group].spec.stays_whole())
      continue;
    const auto [weights, gradient, optimizer] = plan.offload.homes_of(group);
    ++homes.weights[static_cast<int>(weights)];
    if (!rank_plan.placement(group).frozen) ++homes.gradients[static_cast<int>(gradient)];
    if (rank_plan.placement(group).updates()) ++homes.optimizer[static_cast<int>(optimizer)];
  }
  for (int unit = 0; unit + 1 < plan.unit_count(); ++unit) {
    if (rank_plan.runs(unit)) ++homes.activations[static_cast<int>(plan.offload.activations_of(unit))];
  }
  return homes;
}

std::optional<Tier> only_tier(const Counts& counts) {
  if (std::ranges::count(counts, 0) < kTierCount - 1) return std::nullopt;
  return static_cast<Tier>(std::ranges::max_element(counts) - counts.begin());
}

std::string describe_recomputation(const Plan& plan) {
  constexpr std::string_view kNames[] = {"none", "selective", "full"};
  if (const std::optional<Recompute> common = common_recomputation(plan))
    return std::string(kNames[static_cast<int>(*common)]);
  std::vector<std::string> parts;
  for (const Recompute each : {Recompute::full, Recompute::selective, Recompute::none}) {
    if (const auto count = std::count(plan.recompute.begin() + 1, plan.recompute.end() - 1, each); count > 0)
      parts.push_back(fmt::format("{} {}", count, kNames[static_cast<int>(each)]));
  }
  return fmt::format("{} (layers)", fmt::join(parts, " + "));
}

std::string describe(const Counts& counts) {
  if (const std::optional<Tier> tier = only_tier(counts)) return std::string(name_of(*tier));
  std::vector<std::string> parts;
  for (int tier = 0; tier < kTierCount; ++tier) {
    if (counts[tier] > 0)
      parts.push_back(fmt::format("{} {}", counts[tier], name_of(static_cast<Tier>(tier))));
  }
  return fmt::format("{} (layers)", fmt::join(parts, " + "));
}

std::string describe_batches(const planner::CompiledPlan& plan) {
  const bool has_waves = plan.plan.layout.has_waves() && plan.plan.layout.rank_count() == 1;
  return fmt::format("{}, {} x {} of {} tokens a step{}, recompute {}",
                     plan.shape.fp8_products ? "fp8" : name_of(plan.shape.dtype), plan.plan.micro_batches,
                     count_of(plan.micro_batch, "sequence"), plan.shape.sequence_length,
                     has_waves ? fmt::format(" in waves of {}", plan.plan.layout.wave) : "",
                     describe_recomputation(plan.plan));
}

struct StateBytes {
  int64_t weights = 0, gradients = 0, optimizer = 0;
};

// Of the buffers for which `counts` is true.
StateBytes state_bytes(const Program& program, const std::function<bool(const Buffer&)>& counts) {
  StateBytes bytes;
  for (const Buffer& buffer : program.buffers) {
    if (!buffer.persistent || !buffer.is_state() || buffer.is_chunked() || !counts(buffer)) continue;
    (buffer.role == Role::weights    ? bytes.weights
     : buffer.role == Role::gradient ? bytes.gradients
                                     : bytes.optimizer) += buffer.bytes;
  }
  return bytes;
}

// All that the plan takes on the device and the host, and for what.
std::string describe_memory(const planner::CompiledPlan& plan) {
  const auto is_in_own_arenas = [](const Buffer& buffer) {
    return buffer.tier != Tier::nvme && !buffer.shared;
  };
  const auto [weights, gradients, optimizer] = state_bytes(plan.programs.front(), is_in_own_arenas);
  const auto [device, host, nvme] = arena_bytes(plan.programs);
  const Offload& offload = plan.plan.offload;
  const int64_t slots = std::accumulate(offload.slots.begin(), offload.slots.end(), 0) * offload.slot_bytes();
  const int64_t process = planner::expected_process_bytes();
  const std::string training =
      plan.plan.purpose != Purpose::train
          ? ""
          : fmt::format("gradients {}, optimizer {}, ", format_bytes(gradients), format_bytes(optimizer));
  const int64_t shared = shared_bytes(plan.programs.front());
  return fmt::format("{}: weights {}{}, {}activations and workspace {}, {}the program {}",
                     format_bytes(device + host + shared + process), format_bytes(weights + shared),
                     shared > 0 ? " (shared by all ranks)" : "", training,
                     format_bytes(device + host - weights - gradients - optimizer - slots),
                     slots > 0 ? fmt::format("staging {}, ", format_bytes(slots)) : "",
                     format_bytes(process));
}

// This and the next two are for a plan that offloads.
std::string describe_homes(const planner::CompiledPlan& plan) {
  const Homes homes = count_homes(plan);
  if (plan.plan.purpose != Purpose::train) return "parameters " + describe(homes.weights);
  return fmt::format("parameters {}, gradients {}, optimizer {}, activations {}", describe(homes.weights),
                     describe(homes.gradients), describe(homes.optimizer), describe(homes.activations));
}

std::string describe_tiers(const planner::CompiledPlan& plan) {
  const auto [device, host, nvme] = arena_bytes(plan.programs);
  const int64_t shared = shared_bytes(plan.programs.front());
  return fmt::format("device {}, host {}{}, nvme {}", format_bytes(device), format_bytes(host),
                     shared > 0 ? fmt::format(" and {} shared", format_bytes(shared)) : "",
                     format_bytes(nvme));
}

std::string describe_traffic(const planner::CompiledPlan& plan) {
  const RankPlan rank_plan = plan.rank_plan();
  const Program& step = *std::ranges::find(plan.programs, ProgramKind::steady_step, &Program::kind);
  const offload::Traffic traffic = offload::traffic_of(step);
  std::string text =
      fmt::format("a step writes {} to disk and reads {}, and copies {} to the device and {} back",
                  format_bytes(traffic.written_bytes), format_bytes(traffic.read_bytes),
                  format_bytes(traffic.loaded_bytes), format_bytes(traffic.stored_bytes));
  if (traffic.host_update_elements > 0)
    text += fmt::format("; the host does {:.0f}% of offloaded updates",
                        100 * plan.plan.offload.host_update_share);

  if (!plan.rates) return text;
  const double tokens =
      hiding_tokens(step, rank_plan, plan.shape.tokens, *plan.rates) * rank_plan.stage().replicas();
  if (!(tokens < 1e15))
    return text + "; activations travel slower than they are computed, so try offload.recompute=full";
  const bool has_waves =
      rank_plan.layout().has_waves() || plan.plan.micro_batches <= rank_plan.stage().replicas();
  return text + fmt::format("; hidden from about {} tokens a step{}", format_count(std::llround(tokens)),
                            has_waves ? "" : " with parallel.schedule=layer-major");
}

std::string describe_attention(Device& device, const Model& model, DType dtype) {
  std::string text;
  for (const ops::AttentionShape& shape : model.attention_shapes) {
    const std::string part = device.describe_attention(shape, dtype);
    if (text.find(part) == std::string::npos) text += (text.empty() ? "" : "; ") + part;
  }
  return text;
}

// Counts what the blocks launch, so that it tells of layers whose sizes FP8 cannot take.
std::string describe_fp8(const Model& model, const models::BatchShape& shape) {
  const std::vector<UnitWork> units = dry_run(model, shape, 1, /*trains=*/true);
  double all = 0, in_fp8 = 0;
  for (const UnitWork& block : std::span(units).subspan(1, units.size() - 2)) {
    for (const Work& work : block.forward) {
      if (work.kind == Work::Kind::product) all += work.flops;
      if (work.is_fp8) in_fp8 += work.flops;
    }
  }
  return fmt::format(
      "{:.0f}% of the blocks' products; {}{}the head, evaluations and any layer whose sizes are not "
      "multiples of {} stay in bf16",
      100 * in_fp8 / all, model.routers.empty() ? "" : "routed experts, routers, ",
      model.tuning.lora ? "adapters, " : "", kFp8Multiple);
}

// The text of the rank that has most of something, or nothing if none has any.
template <typename Describe>
std::string of_fullest(int64_t own, Ranks& ranks, const Describe& describe) {
  const int64_t most = ranks.group().max(own);
  if (most == 0) return "";
  const int fullest = -ranks.group().max(own == most ? -ranks.rank() : -ranks.size());
  const std::string text = ranks.group().first_given(ranks.rank() == fullest ? describe() : "");
  return ranks.size() == 1 ? text : fmt::format("on rank {}, which has the most, {}", fullest, text);
}

int64_t offloaded_bytes(const planner::CompiledPlan& plan) {
  int64_t bytes = 0;
  for (const Buffer& buffer : plan.programs.front().buffers) bytes += buffer.is_chunked() ? buffer.bytes : 0;
  return bytes;
}

void report_plan(const Job& job, const planner::CompiledPlan& plan, Ranks& ranks) {
  const auto tell = [&](std::string_view topic, int64_t amount,
                        std::string (*describe)(const planner::CompiledPlan&)) {
    const std::string text = of_fullest(amount, ranks, [&] { return describe(plan); });
    if (!text.empty()) ranks.reporter().fact(topic, text);
  };
  ranks.reporter().fact("plan", describe_batches(plan));
  tell("memory", arena_bytes(plan.programs)[static_cast<int>(Tier::device)], describe_memory);
  if (const int64_t bytes = checkpoint::kGenerations * plan.rank_plan().saved_bytes();
      plan.plan.takes_snapshots && job.checkpoint.memory_every.is_on())
    ranks.reporter().fact("shared", of_fullest(bytes, ranks, [&] {
                            return format_bytes(bytes) + " more of host memory, for two checkpoints";
                          }));
  tell("offload", offloaded_bytes(plan), describe_homes);
  tell("tiers", offloaded_bytes(plan), describe_tiers);
  if (plan.plan.purpose == Purpose::train) tell("traffic", offloaded_bytes(plan), describe_traffic);
}

void report_transport(const Job& job, const planner::CompiledPlan& plan, Ranks& ranks) {
  if (ranks.group().max(plan.rank_plan().staging_bytes()) == 0) {
    return ranks.reporter().notice(
        fmt::format("{} is {}, but has no effect: it compresses gradients between replicas, and in a job on "
                    "several nodes only between those on different ones.",
                    job.locate("parallel.transport"), name_of(plan.plan.transport)));
  }
  bool has_nodes = false;
  for (int rank = 1; rank < ranks.size(); ++rank)
    has_nodes = has_nodes || ranks.host_of(rank) != ranks.host_of(0);
  ranks.reporter().fact("transport",
                        fmt::format("gradients cross between {} in {}, and are summed in fp32",
                                    has_nodes ? "nodes" : "ranks", name_of(plan.plan.transport)));
}

}  // namespace

void report_setup(const Job& job, const planner::CompiledPlan& plan, const Model& model, Device& device,
                  Ranks& ranks) {
  Reporter& reporter = ranks.reporter();
  reporter.fact("device", device.info().description);
  if (!device.info().shares_host_memory)
    reporter.fact("attention", describe_attention(device, model, plan.shape.dtype));
  if (plan.shape.fp8_products) reporter.fact("fp8", describe_fp8(model, plan.shape));
  if (ranks.size() > 1) reporter.fact("layout", planner::describe(plan.plan.layout, job.parallel));
  if (plan.plan.transport != Transport::fp32) report_transport(job, plan, ranks);
  report_plan(job, plan, ranks);
}

std::optional<Recompute> common_recomputation(const Plan& plan) {
  const auto blocks = std::span(plan.recompute).subspan(1, plan.unit_count() - 2);
  if (std::ranges::adjacent_find(blocks, std::not_equal_to()) != blocks.end()) return {};
  return plan.recompute[1];
}

offload::TierWishes common_tiers(const planner::CompiledPlan& plan) {
  const Homes homes = count_homes(plan);
  return {only_tier(homes.weights), only_tier(homes.gradients), only_tier(homes.optimizer),
          only_tier(homes.activations)};
}

std::string gather_memory_record(const std::vector<Program>& programs, RankGroup& ranks) {
  const TierBytes arenas = arena_bytes(programs);
  Json tiers = Json::Object{};
  for (int tier = 0; tier < kTierCount; ++tier) {
    const auto is_there = [&](const Buffer& buffer) { return buffer.tier == static_cast<Tier>(tier); };
    const auto [weights, gradients, optimizer] = state_bytes(programs.front(), is_there);
    tiers.set(name_of(static_cast<Tier>(tier)),
              Json::Object{{"weights", weights},
                           {"gradients", gradients},
                           {"optimizer", optimizer},
                           {"other", arenas[tier] - weights - gradients - optimizer}});
  }
  return fmt::format("{{\"format\": 1, \"ranks\": [\n{}\n]}}\n",
                     fmt::join(ranks.gather(tiers.dump()), ",\n"));
}

}  // namespace strata::engine
