#include <algorithm>
#include <map>

#include "core/io/checksum.h"
#include "core/random.h"
#include "core/text.h"
#include "engine/recovery/diagnosis.h"

namespace strata::engine {
namespace {

// Ranks that have the same place have the same bits there.
struct Place {
  int64_t group = 0, stage = 0, tensor_index = 0, expert_index = 0, is_master = 0, first = 0, count = 0;

  auto operator<=>(const Place&) const = default;
};

struct Digest {
  Place place;
  uint64_t sum = 0;
  int64_t next_holder = 0;  // in a ring of the ranks that have the place
};

struct Odd {
  int64_t group = -1;
  int rank = 0, other = 0;
  bool is_outvoted = false;
};

// The ring leads through the sharers if they all keep these elements, and then on to the next copy.
int next_holder(const RankPlan& rank_plan, int group, bool is_master) {
  const Placement& placement = rank_plan.placement(group);
  if (placement.shares_weights) return rank_plan.rank();
  const auto next_in = [&](ProcessGroup process_group, int place) {
    const Places places = places_of(process_group, rank_plan.stage(), place);
    return places.at(((place - places.first) / places.step + 1) % places.count);
  };
  const bool is_on_all_sharers = placement.sharded() && !placement.gathers_weights && !is_master;
  const int sharer = is_on_all_sharers ? next_in(placement.sharers, rank_plan.place()) : rank_plan.place();
  return rank_plan.stage().ranks[sharer > rank_plan.place() ? sharer : next_in(placement.copies, sharer)];
}

// Adds up to 0 over all ranks if each has the bits of the next holder.
uint64_t mark_of(const std::vector<Digest>& digests, int rank) {
  uint64_t mark = 0;
  for (const auto& [place, sum, next_holder] : digests) {
    const uint64_t key = random_bits(random_bits(sum, place.group), place.is_master);
    mark += random_bits(key, rank) - random_bits(key, next_holder);
  }
  return mark;
}

std::vector<Digest> digest_weights(Engine& engine, const planner::CompiledPlan& plan) {
  const Program& program = plan.programs.front();
  const RankPlan rank_plan = plan.rank_plan();
  std::vector<Digest> digests;
  for (int group = 0; group < plan.plan.group_count(); ++group) {
    const State::Group& state = program.state.groups[group];
    for (const BufferId id : {state.weights, state.master != state.weights ? state.master : kNoBuffer}) {
      if (id == kNoBuffer) continue;
      const Range elements = program.buffers[id].elements();
      Digest& digest = digests.emplace_back(
          Digest{{group, rank_plan.stage_number(), rank_plan.tensor_index(),
                  rank_plan.model().groups[group].spec.holds_experts() ? rank_plan.expert_index() : 0,
                  id != state.weights ? 1 : 0, elements.first, elements.count}});
      digest.next_holder = next_holder(rank_plan, group, id != state.weights);
      engine.scan(id, elements, [&](int64_t /*first*/, std::span<const float> values) {
        digest.sum = random_bits(digest.sum, checksum(std::as_bytes(values)));
      });
    }
  }
  return digests;
}

Odd find_odd(const std::vector<std::string>& all) {
  std::map<Place, std::map<uint64_t, std::vector<int>>> holders;
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    for (const auto& digest : unpack<Digest>(all[rank])) holders[digest.place][digest.sum].push_back(rank);
  }
  for (const auto& [place, camps] : holders) {
    if (camps.size() == 1) continue;
    const auto [few, many] =
        std::ranges::minmax_element(camps, {}, [](const auto& camp) { return camp.second.size(); });
    return {place.group, few->second.front(), many->second.front(), few->second.size() < many->second.size()};
  }
  return {};
}

}  // namespace

bool has_replicas(const Layout& layout) {
  return std::ranges::any_of(layout.stages, [](const Stage& stage) { return stage.replicas() > 1; });
}

std::optional<Failure> compare_replicas(Engine& engine, const planner::CompiledPlan& plan, Ranks& ranks) {
  engine.finish_updates();
  const std::vector<Digest> digests = digest_weights(engine, plan);
  if (ranks.group().sum(mark_of(digests, ranks.rank())) == 0) return std::nullopt;
  const Odd odd = ranks.of_first(find_odd(ranks.group().gather(pack(digests))));
  if (odd.group < 0) return std::nullopt;
  const std::string& name = engine.model().groups[odd.group].members().front().piece.parameter.name;
  return Failure{fmt::format("The replicas have diverged: {} and {} have different weights in or beside {}. "
                             "Test the memory and the links of {}.",
                             ranks.describe(odd.rank), ranks.describe(odd.other), quote(name),
                             odd.is_outvoted ? "the former, which the others outvote" : "both"),
                 odd.is_outvoted ? odd.rank : -1};
}

}  // namespace strata::engine
