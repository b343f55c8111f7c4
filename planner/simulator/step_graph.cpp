#include "planner/simulator/step_graph.h"

#include <algorithm>
#include <utility>

namespace strata::planner {
namespace {

constexpr int kHost = static_cast<int>(StreamKind::host);

// Pairs each call on the side stream with the backward_input before it, unless it has to wait for that.
std::vector<const Action*> find_partners(const Program& program) {
  std::vector<const Action*> partners(program.actions.size());
  std::array<int, kStreamCount> first_held;  // each stream's first action that waits for `input`
  int input = -1;
  for (int index = 0; index < std::ssize(program.actions); ++index) {
    const Action& action = program.actions[index];
    if (action.kind == ActionKind::backward_input) {
      input = index;
      first_held.fill(INT32_MAX);
    }
    if (input < 0) continue;
    const auto is_held = [&](const ActionRef& wait) {
      return wait.action < index &&
             wait.action >= first_held[static_cast<int>(program.actions[wait.action].stream)];
    };
    int& first = first_held[static_cast<int>(action.stream)];
    if (index == input || std::ranges::any_of(action.waits, is_held)) first = std::min(first, index);
    if (!action.runs_unit() || index == input) continue;
    if (action.stream == StreamKind::side_compute && first > index) {
      partners[index] = &program.actions[input];
      partners[input] = &action;
    }
    input = -1;
  }
  return partners;
}

}  // namespace

size_t StepGraph::Hash::operator()(const Key& key) const {
  size_t hash = 0;
  for (const int64_t part : key)
    hash = (hash ^ static_cast<size_t>(part)) * 0x9e3779b97f4a7c15U + (hash >> 29);
  return hash;
}

StepGraph::StepGraph(const Scenario& scenario, const Cluster& cluster, const Cohorts& cohorts,
                     const std::vector<Program>& programs, int steps)
    : scenario_(scenario),
      cohorts_(cohorts),
      programs_(programs),
      costs_(scenario, cluster, cohorts),
      ranks_(programs.size()) {
  for (size_t cohort = 0; cohort < programs.size(); ++cohort) {
    ranks_[cohort].spans.resize(programs[cohort].actions.size());
    ranks_[cohort].last_on.fill(Timeline::kNone);
    ranks_[cohort].issued_after.fill(Timeline::kNone);
    // Otherwise nearly all of NCCL's kernels are on one stream.
    const Layout& layout = scenario.plan.layout;
    const Stage& stage = layout.stages[cohorts.all[cohort].stage];
    const bool is_split = stage.tensor > 1 || stage.expert > 1;
    ranks_[cohort].orders_launches = scenario.plan.overlaps && (is_split || layout.stage_count() > 1);
    if (scenario.plan.overlaps && is_split) ranks_[cohort].partners = find_partners(programs[cohort]);
  }
  for (int step = 0; step < steps; ++step) {
    report_before_ = ranks_.front().last_on[kHost];
    add_step();
  }
  std::vector<Timeline::Cost> costs;
  costs.reserve(demands_.size());
  for (const SharedDemand& shared : demands_) costs.push_back(shared.demand.cost());
  timeline_.run(costs, costs_.resource_count());
}

int StepGraph::last_report() const {
  const auto end_of = [&](const Rank& rank) { return timeline_.end(rank.last_on[kHost]); };
  return std::ranges::max_element(ranks_, {}, end_of)->last_on[kHost];
}

void StepGraph::add_step() {
  for (auto& [key, series] : series_) series = {.demand = series.demand};
  for (int cohort = 0; cohort < std::ssize(ranks_); ++cohort) {
    for (int index = 0; index < std::ssize(ranks_[cohort].spans); ++index) add_action(cohort, index);
  }
  for (const auto& [key, own] : far_ends_) {
    const auto far = ends_.find(key);
    if (far == ends_.end()) continue;
    timeline_.order(far->second.first, own.first);
    timeline_.order(far->second.last, own.last);
  }
  ends_.clear();
  far_ends_.clear();
}

void StepGraph::add_action(int cohort, int index) {
  Rank& rank = ranks_[cohort];
  const Action& action = programs_[cohort].actions[index];
  Span span;
  if (action.kind == ActionKind::exchange) {
    span = add_exchange(cohort, action);
  } else {
    span.first = span.last = task_for(cohort, action, rank.partners.empty() ? nullptr : rank.partners[index]);
  }

  int entry = span.first;
  if (rank.orders_launches &&
      (action.process_group ||
       (action.runs_unit() && demands_[timeline_.cost(entry)].demand.has_collectives))) {
    // A collective's kernel starts without the other members, and its task only with them all.
    if (action.process_group && action.kind != ActionKind::exchange) {
      entry = timeline_.add(Timeline::kNone);
      timeline_.order(entry, span.first);
    }
    // A compressed sum is a row of exchanges, of which the last starts near its end.
    timeline_.order(std::exchange(rank.last_launch, action.is_compressed() ? span.last : entry), entry);
  }

  // What the side stream does outside collectives takes its turn with compute.
  const auto stream =
      static_cast<int>(action.stream == StreamKind::side_compute ? StreamKind::compute : action.stream);
  timeline_.order(rank.last_on[stream], entry);
  if (stream != kHost && std::exchange(rank.issued_after[stream], rank.last_on[kHost]) != rank.last_on[kHost])
    timeline_.order(rank.last_on[kHost], entry);
  // A later action's span is still that of the step before.
  for (const ActionRef& wait : action.waits) timeline_.order(rank.spans[wait.action].last, entry);
  // Collectives are hidden only behind a call on the side stream that is ready when they start.
  if (action.kind == ActionKind::backward_input && !rank.partners.empty() &&
      rank.partners[index] != nullptr) {
    const Action& beside = *rank.partners[index];
    for (const ActionRef& wait : beside.waits) {
      if (wait.action < index || &programs_[cohort].actions[wait.action] > &beside)
        timeline_.order(rank.spans[wait.action].last, entry);
    }
  }
  rank.spans[index] = span;
  rank.last_on[stream] = span.last;
}

// Cohorts that do an action together get the same task.
int StepGraph::task_for(int cohort, const Action& action, const Action* partner) {
  const Program& program = programs_[cohort];
  const Cohort& own = cohorts_.all[cohort];
  const auto kind = static_cast<int64_t>(action.kind);
  Key key;
  if (action.runs_unit()) {
    const std::vector<int64_t>& kinds = cohorts_.kinds[own.stage];
    const UnitCost& unit = scenario_.plan.models[own.stage].units[action.unit];
    const bool exchanges = unit.routes && action.kind != ActionKind::backward_weights &&
                           (action.piece == 0 || action.piece == unit.pieces - 1);
    key = {-1, exchanges ? own.expert_circle : own.circle[static_cast<int>(ProcessGroup::tensor)], kind,
           action.unit + int64_t{action.piece} * scenario_.plan.unit_count(), kinds[action.micro_batch]};
    if (partner != nullptr)
      key[5] = kinds[partner->micro_batch] * scenario_.plan.unit_count() + partner->unit;
  } else if (action.process_group) {
    key = {static_cast<int>(*action.process_group), own.circle[static_cast<int>(*action.process_group)], kind,
           action.group};
  } else {
    key = {-2, cohort, kind, static_cast<int64_t>(action.stream)};
    for (const Binding& binding : action.bindings) {
      key[4] += program.bytes_of(binding);
      key[5] += static_cast<int>(program.buffers[binding.buffer].tier) * program.bytes_of(binding);
    }
  }

  const auto [entry, is_new] = series_.try_emplace(key, Series{.demand = static_cast<int>(demands_.size())});
  if (is_new) demands_.emplace_back();
  Series& series = entry->second;
  if (SharedDemand& shared = demands_[series.demand]; shared.last_cohort < cohort) {
    shared.last_cohort = cohort;
    shared.demand.join(costs_.of_action(cohort, program, action, partner));
  }
  if (std::exchange(series.cohort, cohort) != cohort) series.next = 0;
  if (series.next == series.tasks.size()) series.tasks.push_back(timeline_.add(series.demand));
  return series.tasks[series.next++];
}

StepGraph::Span StepGraph::add_exchange(int cohort, const Action& action) {
  const Program& program = programs_[cohort];
  const Span span = {timeline_.add(Timeline::kNone), timeline_.add(Timeline::kNone)};
  timeline_.order(span.first, span.last);
  for (const Binding& binding : action.bindings) {
    const Buffer& buffer = program.buffers[binding.buffer];
    const bool sends = binding.role == Role::source;
    // In round-robin order a buffer may go to several ranks, so messages match by their number on the
    // channel.
    const auto process_group = static_cast<int64_t>(action.process_group.value());
    const bool rotates = scenario_.plan.layout.rotates();
    const int number = rotates ? messages_[{cohort, binding.peer, sends ? 1 : 0, process_group}]++ : 0;
    const auto post_of = [&](int whose, bool sending) {
      if (rotates)
        return Key{whose, sending ? 1 : 0, whose == cohort ? binding.peer : cohort, process_group, number};
      const int ordinal =
          buffer.micro_batch < 0 ? -1 : cohorts_.ordinals[cohorts_.all[whose].stage][buffer.micro_batch];
      return Key{whose, sending ? 1 : 0, static_cast<int64_t>(buffer.role), buffer.owner, ordinal};
    };
    int64_t bytes = program.bytes_of(binding);
    if (buffer.micro_batch >= 0)
      bytes = bytes * cohorts_.sizes[buffer.micro_batch].own / scenario_.micro_batch;

    const auto [entry, is_new] =
        message_demands_.try_emplace({cohort, binding.peer, sends ? 1 : 0, bytes, std::ssize(action.bindings),
                                      buffer.micro_batch >= 0 ? 1 : 0},
                                     static_cast<int>(demands_.size()));
    if (is_new) {
      demands_.push_back({costs_.of_message(cohort, static_cast<double>(bytes), buffer.micro_batch >= 0,
                                            binding.peer, sends, action.bindings.size())});
    }
    const int message = timeline_.add(entry->second);
    timeline_.order(span.first, message);
    timeline_.order(message, span.last);
    ends_.emplace(post_of(cohort, sends), Span{span.first, message});
    far_ends_.emplace_back(post_of(cohorts_.of_rank[binding.peer], !sends), Span{message, span.last});
  }
  return span;
}

}  // namespace strata::planner
