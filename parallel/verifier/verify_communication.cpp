#include <list>
#include <map>
#include <span>
#include <tuple>

#include "parallel/verifier/verify.h"

namespace strata::inline parallel {
namespace {

Error event_fault(int rank, const CommEvent& event, std::string_view fault) {
  return Error("The {} program of rank {} is faulty: action {} {}. Please report this.",
               to_text(static_cast<ProgramKind>(event.program)), rank, event.action, fault);
}

// Lets each rank go on to its next action once all who take part in the present one have come.
class Rendezvous {
 public:
  Rendezvous(const std::vector<CommTrace>& traces, const Plan& plan) : ranks_(traces.size()) {
    for (size_t rank = 0; rank < ranks_.size(); ++rank) {
      ranks_[rank].ahead = traces[rank];
      const RankPlan rank_plan(plan, static_cast<int>(rank));
      for (int process_group = 0; process_group < kProcessGroupCount; ++process_group) {
        const std::vector<int> members = rank_plan.members(static_cast<ProcessGroup>(process_group));
        ranks_[rank].process_groups[process_group] = {members.front(), members.size()};
      }
      free_.push_back(static_cast<int>(rank));
    }
  }

  void run() {
    while (!free_.empty()) {
      const int rank = free_.back();
      free_.pop_back();
      enter_next_action(rank);
    }
    for (const auto& [place, waiting] : places_) {
      if (!waiting.empty()) throw event_fault(waiting.front().rank, *waiting.front().event, "waits for ever");
    }
  }

 private:
  struct Rank {
    std::span<const CommEvent> ahead;
    int open = 0;                                                           // events of the present action
    std::array<std::pair<int, size_t>, kProcessGroupCount> process_groups;  // the first member and the size
  };
  struct Arrival {
    int rank = 0;
    const CommEvent* event = nullptr;
  };

  void enter_next_action(int rank) {
    std::span<const CommEvent>& ahead = ranks_[rank].ahead;
    while (!ahead.empty() && ahead.front().kind == CommEvent::Kind::measure) ahead = ahead.subspan(1);
    size_t count = 0;
    while (count < ahead.size() && ahead[count].program == ahead[0].program &&
           ahead[count].action == ahead[0].action)
      ++count;
    const std::span<const CommEvent> present = ahead.first(count);
    ahead = ahead.subspan(count);
    ranks_[rank].open = static_cast<int>(count);
    for (const CommEvent& event : present) arrive(rank, event);
  }

  void arrive(int rank, const CommEvent& event) {
    // A message, from and to; or a process group's first member, and the process group.
    std::tuple place(true, rank, event.party);
    size_t expected = 2;
    if (event.kind == CommEvent::Kind::receive) place = {true, event.party, rank};
    if (event.kind == CommEvent::Kind::collective) {
      const auto [first, size] = ranks_[rank].process_groups.at(event.party);
      place = {false, first, event.party};
      expected = size;
    }
    // Several messages of one action to one peer pair up in their order.
    std::list<Arrival>& waiting = places_[place];
    if (!waiting.empty()) {
      const auto& [other, theirs] = waiting.front();
      if (other == rank) return waiting.push_back({rank, &event});
      if (theirs->program != event.program || theirs->digest != event.digest ||
          theirs->elements != event.elements)
        throw event_fault(rank, event,
                          fmt::format("does not match action {} of rank {}", theirs->action, other));
    }
    if (waiting.size() + 1 < expected) return waiting.push_back({rank, &event});
    for (; expected > 1; --expected, waiting.pop_front()) leave(waiting.front().rank);
    leave(rank);
  }

  void leave(int rank) {
    if (--ranks_[rank].open == 0) free_.push_back(rank);
  }

  std::vector<Rank> ranks_;
  std::vector<int> free_;
  std::map<std::tuple<bool, int, int>, std::list<Arrival>> places_;
};

// The measured ranges of each slab must cover it without overlap.
void check_norm(const std::vector<CommTrace>& traces, const Plan& plan, ProgramKind kind) {
  struct Slab {
    int64_t elements = 0;
    std::vector<Range> measured;
  };
  std::map<std::array<int, 3>, Slab> slabs;  // by group, tensor index and expert index
  for (size_t rank = 0; rank < traces.size(); ++rank) {
    const RankPlan rank_plan(plan, static_cast<int>(rank));
    const auto slab_of = [&](int group) -> Slab& {
      const GroupSpec& spec = rank_plan.model().groups.at(group).spec;
      return slabs[{group, spec.sharded_over.tensor ? rank_plan.tensor_index() : 0,
                    spec.holds_experts() ? rank_plan.expert_index() : 0}];
    };
    for (int group = 0; group < plan.group_count(); ++group) {
      if (rank_plan.placement(group).updates()) slab_of(group).elements = rank_plan.placement(group).elements;
    }
    for (const CommEvent& event : traces[rank]) {
      if (event.kind == CommEvent::Kind::measure && event.program == static_cast<int>(kind))
        slab_of(event.party).measured.push_back(event.elements);
    }
  }
  for (auto& [key, slab] : slabs) {
    if (!tile(std::move(slab.measured), {0, slab.elements}))
      throw program_fault({.kind = kind}, "the norm does not count each element of group {} once", key[0]);
  }
}

}  // namespace

void verify_communication(const std::vector<CommTrace>& traces, const Plan& plan) {
  STRATA_CHECK(std::ssize(traces) == plan.layout.rank_count());
  Rendezvous(traces, plan).run();
  if (plan.purpose != Purpose::train) return;
  for (const ProgramKind kind : {ProgramKind::first_step, ProgramKind::steady_step})
    check_norm(traces, plan, kind);
}

}  // namespace strata::inline parallel
