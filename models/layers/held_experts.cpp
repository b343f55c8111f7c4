#include "models/layers/held_experts.h"

#include <algorithm>

namespace strata::models {
namespace {

constexpr int64_t kMostPieces = 16;

}  // namespace

HeldExperts::HeldExperts(int64_t layer, const Model& model) {
  const std::vector<BlockSpec>& blocks = model.architecture->blocks;
  const ExpertsSpec& spec = blocks[layer].experts.value();
  const auto earlier = std::count_if(blocks.begin(), blocks.begin() + layer,
                                     [](const BlockSpec& block) { return block.experts.has_value(); });
  const ExpertShare& share = model.expert_share;
  const Range of_replica = share.of(spec.count, share.index), own = model.share.of(of_replica.count);
  for (int64_t place = of_replica.first + own.first; std::ssize(numbers) < own.count; ++place)
    numbers.push_back(share.order.empty() ? static_cast<int32_t>(place) : share.order.at(earlier).at(place));

  int64_t most_experts = 1;
  for (int replica = 0; replica < share.degree; ++replica) {
    const int64_t experts = std::max<int64_t>(share.room_for(spec.count, replica), 1);
    most_experts = std::max(most_experts, experts);
    rooms.push_back(model.share.room_for(experts));
  }
  room = rooms[share.index];
  most_room = std::ranges::max(rooms);
  if (share.ratios.empty()) rooms.clear();

  // A device must hold the embedding whole, so pieces of half its size cost no more memory while one is at
  // work and the next on its way. Their number decides the order of sums, and so does not follow the tiers.
  const int64_t wanted = divide_up(most_experts * 3 * spec.hidden_width, divide_up(model.vocabulary_size, 2));
  const int64_t each = divide_up(most_experts, std::min(wanted, kMostPieces));
  pieces = static_cast<int>(divide_up(most_experts, each));
}

}  // namespace strata::models
