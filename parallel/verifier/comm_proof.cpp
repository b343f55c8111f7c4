// Two facts about all ranks' traces follow from small summaries of each.
//
// That they match: each rank adds marks to a sum, in which those of the two ends of a transfer cancel, as do
// those of the members of a collective, and the ends of the ranges that the norm measures.
//
// That no rank waits for ever: events that meet get the same label, as do their counterparts in other
// replicas. If all ranks' orders of labels fit into one order, the first unfinished event in that can always
// go ahead.

#include <map>
#include <set>

#include "core/random.h"
#include "core/rank_group.h"
#include "parallel/verifier/verify.h"

namespace strata::inline parallel {
namespace {

uint64_t mark_of(std::initializer_list<int64_t> values) {
  uint64_t mark = 0;
  for (const int64_t value : values) mark = random_bits(mark, value);
  return mark;
}

// One label must come before another.
struct Precedence {
  uint64_t first = 0, then = 0;

  auto operator<=>(const Precedence&) const = default;
};

class Summarizer {
 public:
  explicit Summarizer(const RankPlan& rank_plan)
      : rank_plan_(rank_plan), stage_of_(rank_plan.layout().rank_count()) {
    for (int stage = 0; stage < rank_plan.layout().stage_count(); ++stage) {
      for (const int rank : rank_plan.layout().stages[stage].ranks) stage_of_[rank] = stage;
    }
    for (int number = 0; number < kProcessGroupCount; ++number)
      members_[number] = rank_plan.members(static_cast<ProcessGroup>(number));
  }

  std::string summarize(const CommTrace& trace) {
    std::set<Precedence> order;
    std::vector<uint64_t> earlier, present;
    const CommEvent* last = nullptr;
    for (const CommEvent& event : trace) {
      if (event.kind == CommEvent::Kind::measure) {
        marks_ += measured(event.program, event.party, event.elements);
        continue;
      }
      if (last != nullptr && (last->program != event.program || last->action != event.action))
        earlier = std::exchange(present, {});
      present.push_back(add(event));
      for (const uint64_t label : earlier) order.insert({label, present.back()});
      last = &event;
    }
    if (rank_plan_.plan().purpose == Purpose::train) expect_norm();
    return to_message(marks_) + pack(std::vector(order.begin(), order.end()));
  }

 private:
  // Gives its label.
  uint64_t add(const CommEvent& event) {
    const int own = rank_plan_.rank();
    const bool is_collective = event.kind == CommEvent::Kind::collective;
    const bool is_sent = event.kind == CommEvent::Kind::send;
    const int from = is_collective ? members_.at(event.party).front() : is_sent ? own : event.party;
    const int to = is_collective ? -1 - event.party : is_sent ? event.party : own;
    const int64_t number = counts_[{from, to}]++;
    const uint64_t mark = mark_of({from, to, number, event.program, static_cast<int64_t>(event.digest),
                                   event.elements.first, event.elements.count, event.subject});
    const uint64_t others = is_collective ? members_[event.party].size() - 1 : 1;
    marks_ += from == own ? -others * mark : mark;
    return mark_of({stage_of_.at(from), is_collective ? to : stage_of_.at(to), event.program, event.subject,
                    counts_of_kind_[{from, to, event.program, event.subject}]++});
  }

  uint64_t measured(int program, int group, Range elements) const {
    const GroupSpec& spec = rank_plan_.model().groups.at(group).spec;
    const auto at = [&](int64_t element) {
      return mark_of({program, group, spec.sharded_over.tensor ? rank_plan_.tensor_index() : 0,
                      spec.holds_experts() ? rank_plan_.expert_index() : 0, element});
    };
    return at(elements.end()) - at(elements.first);
  }

  // By the rank that has the first copy of a slab's first element.
  void expect_norm() {
    for (int group = 0; group < rank_plan_.plan().group_count(); ++group) {
      const Placement& placement = rank_plan_.placement(group);
      if (!placement.updates() || placement.shard.first != 0 || placement.copy != 0) continue;
      for (const ProgramKind kind : {ProgramKind::first_step, ProgramKind::steady_step})
        marks_ -= measured(static_cast<int>(kind), group, {0, placement.elements});
    }
  }

  const RankPlan& rank_plan_;
  std::vector<int> stage_of_;
  std::array<std::vector<int>, kProcessGroupCount> members_;
  std::map<std::array<int, 2>, int64_t> counts_;
  std::map<std::array<int64_t, 4>, int64_t> counts_of_kind_;
  uint64_t marks_ = 0;
};

std::vector<Precedence> order_in(std::string_view summary) {
  return unpack<Precedence>(summary.substr(sizeof(uint64_t)));
}

}  // namespace

std::string summarize_communication(const CommTrace& trace, const RankPlan& rank_plan) {
  return Summarizer(rank_plan).summarize(trace);
}

std::string join_summaries(std::string_view some, std::string_view others) {
  std::vector<Precedence> order;
  std::ranges::set_union(order_in(some), order_in(others), std::back_inserter(order));
  return to_message(from_message<uint64_t>(some) + from_message<uint64_t>(others)) + pack(order);
}

bool proves_communication(std::string_view summary) {
  if (from_message<uint64_t>(summary) != 0) return false;
  const std::vector<Precedence> order = order_in(summary);
  std::map<uint64_t, int64_t> waits_for;
  for (const auto& [first, then] : order) {
    waits_for.try_emplace(first, 0);
    ++waits_for[then];
  }
  std::vector<uint64_t> done;
  for (const auto& [label, count] : waits_for) {
    if (count == 0) done.push_back(label);
  }
  for (size_t next = 0; next < done.size(); ++next) {
    for (const Precedence& each : std::ranges::equal_range(order, done[next], {}, &Precedence::first)) {
      if (--waits_for[each.then] == 0) done.push_back(each.then);
    }
  }
  return done.size() == waits_for.size();
}

}  // namespace strata::inline parallel
