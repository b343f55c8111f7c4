#include <algorithm>
#include <span>

#include "parallel/verifier/verify.h"

namespace strata::inline parallel {
namespace {

// Whether the action can reach a buffer in this tier.
bool reaches(const Action& action, const Binding& binding, Tier tier) {
  const bool is_source = binding.role == Role::source;
  switch (action.kind) {
    case ActionKind::load:
      return tier == (is_source ? Tier::host : Tier::device);
    case ActionKind::store:
      return tier == (is_source ? Tier::device : Tier::host);
    case ActionKind::read:
      return tier == (is_source ? Tier::nvme : Tier::host);
    case ActionKind::write:
      return tier == (is_source ? Tier::host : Tier::nvme);
    case ActionKind::snapshot:
      return true;
    case ActionKind::fence:
      return tier == (binding.role == Role::target ? Tier::device : Tier::host);
    default:
      return tier ==
             (is_device_queue(action.stream) && binding.role != Role::host_batch ? Tier::device : Tier::host);
  }
}

// Numbers the values of each buffer that has copies, and follows which one every copy holds. The buffer is
// cut wherever a copy or a binding ends.
class Versions {
 public:
  explicit Versions(const Program& program)
      : program_(program), cuts_(program.buffers.size()), newest_(cuts_.size()), held_(cuts_.size()) {
    for (const Buffer& buffer : program.buffers) {
      if (buffer.copy_of != kNoBuffer) cut(buffer.copy_of, buffer.elements());
    }
    for (const Action& action : program.actions) {
      for (const Binding& binding : action.bindings) {
        if (follows(binding.buffer)) cut(program.original(binding.buffer), program.part_of(binding));
      }
    }
    for (BufferId id = 0; id < std::ssize(cuts_); ++id) {
      if (cuts_[id].empty()) continue;
      cut(id, program.buffers[id].elements());
      std::sort(cuts_[id].begin(), cuts_[id].end());
      cuts_[id].erase(std::unique(cuts_[id].begin(), cuts_[id].end()), cuts_[id].end());
      newest_[id].resize(cuts_[id].size());
    }
    for (BufferId id = 0; id < std::ssize(cuts_); ++id) {
      const Buffer& buffer = program.buffers[id];
      if (follows(id))
        held_[id].assign(intervals(id, buffer.elements()).count,
                         buffer.persistent || buffer.carry == Carry::in ? 0 : -1);
    }
  }

  bool follows(BufferId id) const { return !cuts_[program_.original(id)].empty(); }

  bool is_newest(BufferId id, Range part) { return std::ranges::equal(held(id, part), newest(id, part)); }

  void write(BufferId id, Range part) {
    ++writes_;
    std::ranges::fill(held(id, part), writes_);
    std::ranges::fill(newest(id, part), writes_);
  }

  void copy(BufferId source, BufferId target, Range part) {
    std::ranges::copy(held(source, part), held(target, part).begin());
  }

 private:
  void cut(BufferId original, Range part) {
    cuts_[original].insert(cuts_[original].end(), {part.first, part.end()});
  }

  Range intervals(BufferId id, Range part) const {
    const std::vector<int64_t>& cuts = cuts_[program_.original(id)];
    const auto first = std::lower_bound(cuts.begin(), cuts.end(), part.first);
    return {first - cuts.begin(), std::lower_bound(first, cuts.end(), part.end()) - first};
  }

  std::span<int> newest(BufferId id, Range part) {
    const Range range = intervals(id, part);
    return std::span(newest_[program_.original(id)]).subspan(range.first, range.count);
  }

  std::span<int> held(BufferId id, Range part) {
    const Range range = intervals(id, part).from(intervals(id, program_.buffers[id].elements()).first);
    return std::span(held_[id]).subspan(range.first, range.count);
  }

  const Program& program_;
  std::vector<std::vector<int64_t>> cuts_;  // by original
  std::vector<std::vector<int>> newest_;    // likewise
  std::vector<std::vector<int>> held_;      // by buffer
  int writes_ = 0;
};

void check_reach(const Program& program, const Action& action) {
  for (const Binding& binding : action.bindings) {
    const Buffer& buffer = program.buffers[binding.buffer];
    const Range part = program.part_of(binding);
    if (overlap(part, buffer.elements()) != part || (buffer.tier == Tier::nvme && part != buffer.elements()))
      throw program_fault(program, action, "reaches outside {}", to_text(buffer));
    if (!reaches(action, binding, buffer.tier))
      throw program_fault(program, action, "finds {} in the wrong tier", to_text(buffer));
  }
}

void follow_move(const Program& program, const Action& action, Versions& versions) {
  const Binding &source = action.bindings.at(0), &target = action.bindings.at(1);
  const bool converts = program.buffers[source.buffer].dtype != program.buffers[target.buffer].dtype;
  if (program.original(source.buffer) != program.original(target.buffer) ||
      program.part_of(source) != program.part_of(target) || converts != (action.kind == ActionKind::convert))
    throw program_fault(program, action, "copies between different things");
  versions.copy(source.buffer, target.buffer, program.part_of(source));
}

void follow(const Program& program, const Action& action, Versions& versions) {
  const auto is_followed = [&](const Binding& binding) { return versions.follows(binding.buffer); };
  if (action.moves() && std::ranges::any_of(action.bindings, is_followed))
    return follow_move(program, action, versions);
  for (const Binding& binding : action.bindings) {
    if (!is_followed(binding)) continue;
    // A unit that overwrites a gradient leaves its gaps as they were.
    const bool keeps =
        binding.access != Access::write || (action.runs_unit() && binding.role == Role::gradient);
    if (keeps && !versions.is_newest(binding.buffer, program.part_of(binding)))
      throw program_fault(program, action, "uses an outdated {}", to_text(program.buffers[binding.buffer]));
    if (binding.access != Access::read) versions.write(binding.buffer, program.part_of(binding));
  }
}

}  // namespace

void verify_copies(const Program& program, const RankPlan& rank_plan) {
  for (const Action& action : program.actions) check_reach(program, action);
  Versions versions(program);
  for (const Action& action : program.actions) follow(program, action, versions);

  for (BufferId id = 0; id < std::ssize(program.buffers); ++id) {
    const Buffer& buffer = program.buffers[id];
    if (!versions.follows(id) || buffer.is_chunked() || (!buffer.persistent && buffer.carry != Carry::out))
      continue;
    // Only its shard of a gradient is used later.
    const bool is_dead = buffer.role == Role::gradient &&
                         overlap(buffer.elements(), rank_plan.placement(buffer.owner).shard).empty();
    if (!is_dead && !versions.is_newest(id, buffer.elements()))
      throw program_fault(program, "{} is left outdated", to_text(buffer));
  }
}

}  // namespace strata::inline parallel
