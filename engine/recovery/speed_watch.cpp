#include "engine/recovery/speed_watch.h"

#include <algorithm>
#include <utility>

#include "core/json_fields.h"
#include "engine/folder/events.h"
#include "planner/measured_speeds.h"

namespace strata::engine {
namespace {

// A change of plan counts as recent for so many times a restart's cost.
constexpr double kRecentRestarts = 1000;

}  // namespace

SpeedWatch::SpeedWatch(const Job& asked, const PreparedJob& prepared, const std::optional<Replan>& earlier,
                       const Environment& environment, double start_up_seconds, Ranks& ranks,
                       Observer& observer)
    : asked_(asked),
      prepared_(prepared),
      earlier_(earlier),
      ranks_(ranks),
      observer_(observer),
      meter_(prepared.plan().plan.layout, prepared.plan().plan.micro_batches, ranks.group()),
      may_replan_(ranks.of_first(environment.is_launched) && asked.may_replan() && prepared.was_searched()),
      stragglers_(prepared.plan().plan.layout, prepared.plan().plan.micro_batches,
                  earlier ? earlier->speeds : std::vector<double>()) {
  if (!may_replan_ || !ranks.is_first()) return;
  const double restart_seconds = restart_seconds_for(start_up_seconds);
  int recent = 0;
  const std::vector usual(ranks.size(), 1.0);
  std::vector<double> planned_for = usual;  // by an earlier command, whose plan this one has kept
  for (const RunEvent& event : EventLog(asked.output).read()) {
    if (event.kind == "phase" || (event.kind == "start" && event.number("ranks") != ranks.size()))
      planned_for = usual;
    if (event.kind != "replan") continue;
    if (const std::span speeds = items_at(event.line, "speeds"); speeds.size() == usual.size())
      std::ranges::transform(speeds, planned_for.begin(),
                             [](const Json& speed) { return number_of(speed, 1); });
    // The plan may be for speeds that had changed again before this start measured any.
    wants_paces_ = true;
    if (unix_seconds() - event.time < kRecentRestarts * restart_seconds) ++recent;
  }
  rule_.emplace(earlier ? earlier->speeds : planned_for, restart_seconds, recent);
}

bool SpeedWatch::after_step(const StepMetrics& metrics) {
  metered_seconds_ += metrics.step_seconds;
  if (ranks_.size() == 1 || !meter_.add_step(metrics.busy_seconds)) return false;
  const double seconds = std::exchange(metered_seconds_, 0);
  const std::vector<Pace> paces = meter_.exchange(wants_paces_);
  if (paces.empty()) return false;
  if (ranks_.is_first()) name_stragglers(paces, metrics);
  if (!may_replan_) return false;
  if (ranks_.is_first()) gain_ = judge(paces, metrics, seconds);
  return ranks_.of_first(gain_ > 0);
}

void SpeedWatch::name_stragglers(std::span<const Pace> paces, const StepMetrics& metrics) {
  for (const auto& [rank, busy, planned, lost] : stragglers_.judge(paces)) {
    const std::string text = fmt::format(
        "A straggler: {} works {:.3g} s a step where {:.3g} s is its due, which costs the job {:.3g} s a "
        "step, or "
        "{:.0f}%.",
        ranks_.describe(rank), busy, planned, lost, 100 * lost / std::max(metrics.step_seconds, busy));
    observer_.notice(text);
    EventLog(asked_.output)
        .add("straggler", {{"step", metrics.step}, {"rank", rank}, {"lost_seconds", lost}, {"cause", text}});
  }
}

// A plan that was searched for has had the profile made, so this measures nothing.
const planner::Cluster& SpeedWatch::profile() const {
  return earlier_ ? earlier_->profile : prepared_.machines().profile(prepared_.device());
}

double SpeedWatch::judge(std::span<const Pace> paces, const StepMetrics& metrics, double seconds) {
  const planner::Problem& running = prepared_.planned().problem();
  const planner::Choice& choice = prepared_.planned().choice();
  const planner::Request request = {asked_, running.model, running.optimizer, Purpose::train, true};
  std::vector<double> busy_seconds(paces.size());
  std::ranges::transform(paces, busy_seconds.begin(), &Pace::median);
  const ReplanRule::Sample sample = {
      planner::measured_speeds({request, profile()}, choice, busy_seconds, rule_->speeds()), seconds,
      static_cast<double>(metrics.total_steps - metrics.step) * seconds / Pace::kSteps};
  const double gain = rule_->judge(sample, [&](const std::vector<double>& speeds) {
    const planner::Cluster cluster = planner::with_speeds(profile(), speeds);
    return planner::gain_of_best_plan({request, cluster}, choice);
  });
  wants_paces_ = rule_->is_waiting();
  return gain;
}

Replan SpeedWatch::replan(int64_t step) {
  const std::vector<double> speeds =
      unpack<double>(ranks_.group().from_first(rule_ ? pack(rule_->speeds()) : ""));
  if (ranks_.is_first()) {
    const auto [slowest, fastest] = std::ranges::minmax_element(speeds);
    const std::string text = fmt::format(
        "{} The job goes on after step {} with a plan that should take {:.0f}% less time. That changes the "
        "order of "
        "sums; recovery.replan=false keeps a run's plan.",
        *fastest < planner::kSpeedNoise * *slowest
            ? "All ranks run at their usual speed again."
            : fmt::format("The slowest is {}, at {:.0f}% of the speed of the fastest.",
                          ranks_.describe(static_cast<int>(slowest - speeds.begin())),
                          100 * *slowest / *fastest),
        step, 100 * gain_);
    observer_.notice(text);
    EventLog(asked_.output)
        .add("replan", {{"step", step},
                        {"gain", gain_},
                        {"speeds", Json::Array(speeds.begin(), speeds.end())},
                        {"cause", text}});
  }
  return {profile(), speeds, planner::with_speeds(profile(), speeds)};
}

}  // namespace strata::engine
