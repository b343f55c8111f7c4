#include "core/rank_group.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/error.h"

namespace strata {
namespace {

class LoneRank final : public RankGroup {
 public:
  explicit LoneRank(double timeout_seconds) : RankGroup(0, {0}, timeout_seconds) {}

  std::vector<std::string> all_gather(std::string_view text) override { return {std::string(text)}; }

  std::unique_ptr<RankGroup> split(int colour, int /*key*/) override {
    return colour < 0 ? nullptr : lone_rank(timeout_seconds());
  }

  void transfer(std::span<const Send> sends, std::span<const Receive> receives,
                std::string_view /*purpose*/) override {
    STRATA_CHECK(sends.size() == receives.size());
    for (size_t i = 0; i < sends.size(); ++i) {
      const int64_t bytes = sends[i].from.extent_bytes();
      STRATA_CHECK(bytes == receives[i].to.extent_bytes());
      if (bytes > 0) std::memcpy(receives[i].to.data, sends[i].from.data, bytes);
    }
  }
};

}  // namespace

RankGroup::RankGroup(int rank, std::vector<int> job_ranks, double timeout_seconds)
    : rank_(rank), job_ranks_(std::move(job_ranks)), timeout_seconds_(timeout_seconds) {}

std::unique_ptr<RankGroup> lone_rank(double timeout_seconds) {
  return std::make_unique<LoneRank>(timeout_seconds);
}

std::string format_ranks(std::vector<int> ranks) {
  std::sort(ranks.begin(), ranks.end());
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += fmt::format("{}{}", first == 0 ? "" : ", ", ranks[first]);
    if (last > first) text += fmt::format("-{}", ranks[last]);
  }
  return text;
}

}  // namespace strata
