#include "launcher/plan/plan_view.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "core/rank_group.h"
#include "core/text.h"
#include "job/keys.h"
#include "launcher/terminal_text.h"
#include "planner/describe_choice.h"

namespace strata::launcher {
namespace {

constexpr std::string_view kOtherPlannedKeys[] = {
    "train.micro_batch", "train.precision",     "offload.parameters", "offload.gradients",
    "offload.optimizer", "offload.activations", "offload.recompute"};

constexpr double kSecondsInDay = 86400;

double tokens_per_second(const planner::Outcome& outcome, const planner::Problem& problem) {
  return static_cast<double>(problem.sequences * problem.sequence_length) / outcome.prediction.step_seconds;
}

// Of the peak of the cards in use.
double utilisation(const planner::Outcome& outcome, const planner::Problem& problem) {
  double peak = 0;
  for (const int worker : outcome.choice.workers_by_rank()) {
    const planner::Card& card = *problem.workers[worker].card;
    peak += arithmetic_of(card, problem.dtype).products * card.peak_ratio;
  }
  return problem.flops_per_step() / outcome.prediction.step_seconds / peak;
}

// A line of the details under "Plan 1".
std::string detail(std::string_view topic, std::string_view text) {
  return fmt::format("  {:<14} {}\n", topic, neutralize_line(text));
}

// "3 (x8) : 1 (x2)"
std::string describe_shares(const std::vector<int64_t>& shares) {
  std::string text;
  for (auto first = shares.begin(); first != shares.end();) {
    const auto end = std::find_if(first, shares.end(), [&](int64_t share) { return share != *first; });
    text += fmt::format("{}{}{}", text.empty() ? "" : " : ", *first,
                        end - first > 1 ? fmt::format(" (x{})", end - first) : "");
    first = end;
  }
  return text;
}

std::string describe_stage(const planner::Choice::Stage& stage, const std::vector<planner::Worker>& workers) {
  std::string text = fmt::format("{} on {}", count_of(stage.layers, "layer"),
                                 planner::describe_cards(stage.workers, workers));
  if (stage.tensor > 1) text += fmt::format(", tensor {}", stage.tensor);
  for (const auto& [name, shares] :
       {std::pair("batch", &stage.batch_shares), {"state", &stage.state_shares}}) {
    if (std::ranges::min(*shares) != std::ranges::max(*shares))
      text += fmt::format(", {} shares {}", name, describe_shares(*shares));
  }
  return text;
}

// Equal stages in a row share a line.
std::string stage_lines(const planner::Choice& choice, const std::vector<planner::Worker>& workers) {
  if (choice.settings.order == Order::round_robin)
    return detail("rotation",
                  "all layers, over " + planner::describe_cards(choice.workers_by_rank(), workers));
  std::string lines;
  for (size_t first = 0, end = 0; first < choice.stages.size(); first = end) {
    const std::string text = describe_stage(choice.stages[first], workers);
    while (end < choice.stages.size() && describe_stage(choice.stages[end], workers) == text) ++end;
    lines += detail(
        end - first == 1 ? fmt::format("stage {}", first) : fmt::format("stages {}-{}", first, end - 1),
        end - first == 1 ? text : "each " + text);
  }
  return lines;
}

std::string experts_line(const planner::Choice& choice, const planner::Problem& problem) {
  if (problem.fewest_experts == 0) return "";
  const int degree = choice.settings.expert;
  return detail("experts",
                (degree > 1 ? fmt::format("divided among {} replicas", degree) : "all on each replica") +
                    ", and timed for a router that loads them evenly");
}

std::string dealing_line(const std::optional<planner::Dealing>& dealing) {
  if (!dealing) return "";
  return detail("expert load", fmt::format("by the run's routing, the busiest rank has {:.2f} times its "
                                           "share, and {:.2f} in the order that --out writes",
                                           dealing->load_before, dealing->load_after));
}

// The most that a rank of each kind of card holds.
std::string memory_lines(const planner::Outcome& outcome, const planner::Problem& problem) {
  const std::vector<int> places = outcome.choice.workers_by_rank();
  std::map<int, std::vector<int>> pools;
  for (int rank = 0; rank < std::ssize(places); ++rank)
    pools[problem.workers[places[rank]].pool].push_back(rank);
  std::string lines;
  for (const auto& [pool, ranks] : pools) {
    std::vector<std::string> tiers;
    for (int tier = 0; tier < kTierCount; ++tier) {
      int64_t most = 0;
      for (const int rank : ranks) most = std::max(most, outcome.prediction.memory[rank][tier]);
      if (most > 0)
        tiers.push_back(fmt::format("{} {}", name_of(static_cast<Tier>(tier)), format_bytes(most)));
    }
    const std::string& card = problem.workers[places[ranks.front()]].card->name;
    lines += detail(lines.empty() ? "memory" : "",
                    fmt::format("{}, {}: {}{}", format_ranks(ranks), card,
                                ranks.size() > 1 ? "the fullest has " : "", fmt::join(tiers, ", ")));
  }
  return lines;
}

int64_t offloaded_bytes(const planner::Prediction& prediction) {
  int64_t bytes = 0;
  for (const TierBytes& own : prediction.memory) bytes += own[static_cast<int>(Tier::nvme)];
  return bytes;
}

std::string disk_line(const planner::Outcome& outcome, const planner::Problem& problem) {
  const int64_t offloaded = offloaded_bytes(outcome.prediction), kept = problem.run_folder_bytes;
  std::string text;
  if (offloaded > 0)
    text = fmt::format("{}: {} offloaded, and ", format_bytes(offloaded + kept), format_bytes(offloaded));
  text += format_bytes(kept) + " for checkpoints and the model";
  if (problem.job.checkpoint.keep == 0) text += ", and more with each save (checkpoint.keep is 0)";
  return detail("disk", text);
}

std::string time_line(const planner::Prediction& prediction) {
  std::multimap<double, std::string_view, std::greater<>> parts;
  for (int what = 0; what < planner::kSpentCount; ++what)
    parts.emplace(prediction.spending[what] / prediction.step_seconds,
                  name_of(static_cast<planner::Spent>(what)));
  std::vector<std::string> texts;
  for (const auto& [share, name] : parts) {
    if (share >= 0.005) texts.push_back(fmt::format("{} {:.0f}%", name, 100 * share));
  }
  return detail("time", fmt::format("{}", fmt::join(texts, ", ")));
}

std::string shortfall_of(const planner::Outcome& outcome, const planner::Problem& problem) {
  const planner::Usage& usage = outcome.usage;
  const Tier tier = usage.is_short_of(Tier::device) ? Tier::device
                    : usage.is_short_of(Tier::host) ? Tier::host
                                                    : Tier::nvme;
  const int64_t needed = usage.needed[static_cast<int>(tier)],
                allowed = usage.limits.allowed[static_cast<int>(tier)];
  const planner::Worker& worker = problem.workers[outcome.choice.workers_by_rank()[usage.rank]];
  const std::string place =
      tier == Tier::device
          ? fmt::format("the memory of rank {} ({})", usage.rank, worker.card->name)
          : fmt::format("the {} of node {}", tier == Tier::host ? "host memory" : "NVMe disk", worker.node);
  return fmt::format("{} is short by {}: {} needed, {} available", place, format_bytes(needed - allowed),
                     format_bytes(needed), format_bytes(allowed));
}

std::string row_of(std::string_view label, const planner::Outcome& outcome, const planner::Problem& problem) {
  return fmt::format(
      "{:<9} {:>9.4g} {:>9} {:>5.0f}% {:>6.0f}%  {:<15} {}\n", label, outcome.prediction.step_seconds,
      format_count(std::llround(tokens_per_second(outcome, problem))), 100 * utilisation(outcome, problem),
      100 * outcome.fullness(), name_of(outcome.prediction.bottleneck()),
      neutralize_line(describe(outcome.choice, problem)));
}

Json to_json(const planner::Outcome& outcome, const planner::Problem& problem) {
  const planner::Prediction& prediction = outcome.prediction;
  Json::Array ranks;
  for (const int place : outcome.choice.workers_by_rank()) {
    const planner::Worker& worker = problem.workers[place];
    Json rank = Json::Object{
        {"rank", static_cast<int>(ranks.size())}, {"node", worker.node}, {"gpu", worker.card->name}};
    for (int tier = 0; tier < kTierCount; ++tier)
      rank.set(fmt::format("{}_bytes", name_of(static_cast<Tier>(tier))),
               prediction.memory[ranks.size()][tier]);
    ranks.push_back(std::move(rank));
  }
  Json seconds = Json::Object{};
  for (int what = 0; what < planner::kSpentCount; ++what)
    seconds.set(name_of(static_cast<planner::Spent>(what)), prediction.spending[what]);
  Json plan = Json::Object{{"step_seconds", prediction.step_seconds},
                           {"tokens_per_second", tokens_per_second(outcome, problem)},
                           {"utilisation", utilisation(outcome, problem)},
                           {"fits", outcome.fits()},
                           {"bottleneck", std::string(name_of(prediction.bottleneck()))},
                           {"critical_path_seconds", seconds},
                           {"nvme_written_bytes", prediction.written_bytes},
                           {"run_folder_bytes", problem.run_folder_bytes},
                           {"disk_bytes", offloaded_bytes(prediction) + problem.run_folder_bytes},
                           {"job", planned_keys(problem.job_for(outcome.choice))},
                           {"ranks", ranks}};
  if (!outcome.fits()) plan.set("shortfall", shortfall_of(outcome, problem));
  return plan;
}

}  // namespace

Json planned_keys(const Job& job) {
  Json sections = Json::Object{};
  for (const job::JobKey& key : job::job_keys()) {
    const job::Setting value = key.type.write(job);
    const bool is_planned =
        key.section() == "parallel" || std::ranges::count(kOtherPlannedKeys, key.name) > 0;
    if (!is_planned || value.is_empty() || value.is_auto()) continue;
    Json section = sections.find(key.section()) != nullptr ? *sections.find(key.section()) : Json::Object{};
    section.set(key.leaf(), to_json(value));
    sections.set(key.section(), section);
  }
  return sections;
}

std::string findings_as_text(const planner::Findings& findings, const planner::Problem& problem,
                             const std::optional<planner::Dealing>& dealing) {
  std::string text = fmt::format("{:<9} {:>9} {:>9} {:>6} {:>7}  {:<15} {}\n", "Simulated", "s/step",
                                 "tokens/s", "util.", "memory", "bottleneck", "plan");
  for (size_t index = 0; index < findings.plans.size(); ++index)
    text += row_of(std::to_string(index + 1), findings.plans[index], problem);
  if (const planner::Given& given = problem.given;
      given.has_rivals() && findings.simulated > 0 && problem.workers.size() > 1) {
    const auto add = [&](std::string_view label, const std::optional<planner::Outcome>& outcome,
                         bool skipped) {
      text += outcome ? row_of(label, *outcome, problem)
                      : fmt::format("{:<9} {}\n", label,
                                    skipped ? "not simulated: it seems slower, and would take long"
                                            : "none fits and agrees with the job's keys");
    };
    add("best even", findings.best_even, findings.skipped_even);
    if (!problem.uses_all_cards) add("one card", findings.best_single, findings.skipped_single);
  }

  const planner::Outcome& best = findings.plans.front();
  const std::string step =
      fmt::format("{} of {} tokens", count_of(problem.sequences, "sequence"), problem.sequence_length);
  text += "\nPlan 1\n" + detail("step", step) + stage_lines(best.choice, problem.workers) +
          experts_line(best.choice, problem) + dealing_line(dealing) + memory_lines(best, problem) +
          disk_line(best, problem) + time_line(best.prediction);
  if (const int64_t written = best.prediction.written_bytes; written > 0) {
    const double daily = static_cast<double>(written) * kSecondsInDay / best.prediction.step_seconds;
    text += detail("disk wear", fmt::format("{} written in a step, and {:.3g} TB in a day",
                                            format_bytes(written), daily / 1e12));
  }
  if (!best.fits()) text += detail("does not fit", shortfall_of(best, problem));
  if (!findings.near_misses.empty()) text += "\nFaster, but they do not fit\n";
  for (const planner::Outcome& miss : findings.near_misses)
    text += fmt::format("  {:.4g} s: {}\n    {}\n", miss.prediction.step_seconds,
                        neutralize_line(describe(miss.choice, problem)),
                        neutralize_line(shortfall_of(miss, problem)));
  return text;
}

Json findings_as_json(const planner::Findings& findings, const planner::Problem& problem,
                      const std::optional<planner::Dealing>& dealing) {
  const auto all = [&](const std::vector<planner::Outcome>& outcomes) {
    Json::Array plans;
    for (const planner::Outcome& outcome : outcomes) plans.push_back(to_json(outcome, problem));
    return plans;
  };
  const auto one = [&](const std::optional<planner::Outcome>& outcome) {
    return outcome ? to_json(*outcome, problem) : Json();
  };
  Json json = Json::Object{{"plans", all(findings.plans)},
                           {"best_even", one(findings.best_even)},
                           {"best_single_card", one(findings.best_single)},
                           {"near_misses", all(findings.near_misses)},
                           {"estimated", findings.estimated},
                           {"simulated", findings.simulated}};
  if (dealing)
    json.set("expert_load", Json::Object{{"before", dealing->load_before}, {"after", dealing->load_after}});
  return json;
}

}  // namespace strata::launcher
