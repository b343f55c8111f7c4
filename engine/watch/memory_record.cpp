#include "engine/watch/memory_record.h"

#include "core/json.h"

namespace strata::engine {

std::string gather_memory_record(const std::vector<Program>& programs, RankGroup& ranks) {
  const TierBytes arenas = arena_bytes(programs);
  Json tiers = Json::Object{};
  for (int tier = 0; tier < kTierCount; ++tier) {
    int64_t weights = 0, gradients = 0, optimizer = 0;
    for (const Buffer& buffer : programs.front().buffers) {
      if (!buffer.persistent || !buffer.is_state() || buffer.is_chunked() ||
          buffer.tier != static_cast<Tier>(tier))
        continue;
      (buffer.role == Role::weights    ? weights
       : buffer.role == Role::gradient ? gradients
                                       : optimizer) += buffer.bytes;
    }
    tiers.set(name_of(static_cast<Tier>(tier)),
              Json::Object{{"weights", weights},
                           {"gradients", gradients},
                           {"optimizer", optimizer},
                           {"other", arenas[tier] - weights - gradients - optimizer}});
  }
  std::string lines;
  for (const std::string& line : ranks.gather(tiers.dump())) lines += (lines.empty() ? "" : ",\n") + line;
  return "{\"format\": 1, \"ranks\": [\n" + lines + "\n]}\n";
}

}  // namespace strata::engine
