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

std::vector<std::string> RankGroup::gather(std::string_view text) {
  constexpr std::string_view kPurpose = "a meeting of all ranks";
  // Texts travel in whole words, since no dtype is one byte wide.
  const auto words = [](void* data, int64_t bytes) {
    return Tensor::vector(static_cast<std::byte*>(data), DType::i32, divide_up(bytes, 4));
  };
  if (rank() != 0) {
    int64_t bytes = std::ssize(text);
    std::string padded(text);
    padded.resize(round_up(bytes, 4));
    for (const Send& send : {Send{words(&bytes, sizeof bytes), 0}, Send{words(padded.data(), bytes), 0}})
      transfer({&send, 1}, {}, kPurpose);
    return {};
  }
  std::vector<int64_t> lengths(size());
  std::vector<std::string> texts(size());
  std::vector<Receive> receives;
  for (int member = 1; member < size(); ++member)
    receives.push_back({words(&lengths[member], sizeof(int64_t)), member});
  transfer({}, receives, kPurpose);
  for (Receive& receive : receives) {
    texts[receive.peer].resize(round_up(lengths[receive.peer], 4));
    receive.to = words(texts[receive.peer].data(), lengths[receive.peer]);
  }
  transfer({}, receives, kPurpose);
  for (int member = 1; member < size(); ++member) texts[member].resize(lengths[member]);
  texts[0] = text;
  return texts;
}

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
