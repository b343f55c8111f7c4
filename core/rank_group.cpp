#include "core/rank_group.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/error.h"
#include "core/rank_tree.h"

namespace strata {
namespace {

class LoneRank final : public RankGroup {
 public:
  explicit LoneRank(double timeout_seconds) : RankGroup(0, {0}, timeout_seconds) {}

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

  void transfer_control(std::span<const Send> sends, std::span<const Receive> receives,
                        double /*timeout_seconds*/) override {
    transfer(sends, receives, "");
  }
};

class Subset final : public RankGroup {
 public:
  Subset(RankGroup& whole, std::vector<int> members, int rank, std::vector<int> job_ranks)
      : RankGroup(rank, std::move(job_ranks), whole.timeout_seconds()),
        whole_(whole),
        members_(std::move(members)) {}

  std::unique_ptr<RankGroup> split(int /*colour*/, int /*key*/) override {
    fail_check("only a group with channels of its own is split", __FILE__, __LINE__);
  }

  void transfer(std::span<const Send> sends, std::span<const Receive> receives,
                std::string_view purpose) override {
    whole_.transfer(in_whole(sends), in_whole(receives), purpose);
  }

  void transfer_control(std::span<const Send> sends, std::span<const Receive> receives,
                        double timeout_seconds) override {
    whole_.transfer_control(in_whole(sends), in_whole(receives), timeout_seconds);
  }

 private:
  template <typename Message>
  std::vector<Message> in_whole(std::span<const Message> own) const {
    std::vector<Message> messages(own.begin(), own.end());
    for (Message& message : messages) message.peer = members_.at(message.peer);
    return messages;
  }

  RankGroup& whole_;
  std::vector<int> members_;
};

// Texts travel in whole words, since no dtype is one byte wide.
constexpr int64_t kWordBytes = 4;

Tensor words_of(void* data, int64_t bytes) {
  return Tensor::vector(static_cast<std::byte*>(data), DType::i32, divide_up(bytes, kWordBytes));
}

// Goes ahead of a text, and is all that a short one needs.
struct Envelope {
  int64_t bytes = 0;
  char start[40] = {};

  bool holds_all() const { return bytes <= std::ssize(start); }
};

// Precedes a text that so many neighbours have.
struct Run {
  int64_t members = 1;
  size_t bytes = 0;
};

std::string run_of(std::string_view text) {
  return to_message(Run{.bytes = text.size()}).append(text);
}

std::string join_runs(std::string lower, std::string_view higher) {
  size_t last = 0;
  for (size_t at = 0; at < lower.size();
       at += sizeof(Run) + from_message<Run>({&lower[at], sizeof(Run)}).bytes)
    last = at;
  Run joined = from_message<Run>({&lower[last], sizeof(Run)});
  const Run next = from_message<Run>(higher);
  if (std::string_view(lower).substr(last + sizeof(Run)) != higher.substr(sizeof(Run), next.bytes))
    return std::move(lower.append(higher));
  joined.members += next.members;
  lower.replace(last, sizeof(Run), to_message(joined));
  return std::move(lower.append(higher.substr(sizeof(Run) + next.bytes)));
}

std::vector<std::string> texts_in(std::string_view runs) {
  std::vector<std::string> texts;
  while (!runs.empty()) {
    const Run run = from_message<Run>(runs);
    texts.insert(texts.end(), run.members, std::string(runs.substr(sizeof run, run.bytes)));
    runs.remove_prefix(sizeof run + run.bytes);
  }
  return texts;
}

}  // namespace

RankGroup::RankGroup(int rank, std::vector<int> job_ranks, double timeout_seconds)
    : rank_(rank), job_ranks_(std::move(job_ranks)), timeout_seconds_(timeout_seconds) {}

void RankGroup::send_text(std::string text, std::span<const int> peers, double timeout_seconds) {
  Envelope envelope = {.bytes = std::ssize(text)};
  text.copy(envelope.start, sizeof envelope.start);
  text.resize(round_up(envelope.bytes, kWordBytes));
  std::vector<Send> sends;
  for (const int peer : peers) {
    sends.push_back({words_of(&envelope, sizeof envelope), peer});
    if (!envelope.holds_all()) sends.push_back({words_of(text.data(), envelope.bytes), peer});
  }
  if (!sends.empty()) transfer_control(sends, {}, timeout_seconds);
}

std::vector<std::string> RankGroup::receive_texts(std::span<const int> peers, double timeout_seconds) {
  std::vector<Envelope> envelopes(peers.size());
  std::vector<std::string> texts(peers.size());
  std::vector<Receive> receives;
  receives.reserve(peers.size());
  for (size_t i = 0; i < peers.size(); ++i)
    receives.push_back({words_of(&envelopes[i], sizeof(Envelope)), peers[i]});
  if (!receives.empty()) transfer_control({}, receives, timeout_seconds);
  receives.clear();
  for (size_t i = 0; i < peers.size(); ++i) {
    texts[i].assign(envelopes[i].start, sizeof(Envelope::start));
    texts[i].resize(round_up(envelopes[i].bytes, kWordBytes));
    if (!envelopes[i].holds_all())
      receives.push_back({words_of(texts[i].data(), envelopes[i].bytes), peers[i]});
  }
  if (!receives.empty()) transfer_control({}, receives, timeout_seconds);
  for (size_t i = 0; i < peers.size(); ++i) texts[i].resize(envelopes[i].bytes);
  return texts;
}

// The parent of a missing member knows which one that is. All others wait longer, so that its message is the
// one that is seen.
double RankGroup::longest_wait() const {
  return timeout_seconds_ * (TreeNode(0, size()).height + 1);
}

std::string RankGroup::reduce(std::string text, const Merge& merge) {
  const TreeNode node(rank_, size());
  for (const std::string& theirs : receive_texts(node.children, timeout_seconds_ * node.height))
    text = merge(std::move(text), theirs);
  if (rank_ == 0) return text;
  send_text(std::move(text), {&node.parent, 1}, longest_wait());
  return "";
}

std::string RankGroup::all_reduce(std::string text, const Merge& merge) {
  text = reduce(std::move(text), merge);
  const TreeNode node(rank_, size());
  if (rank_ != 0) text = std::move(receive_texts({&node.parent, 1}, longest_wait()).front());
  if (!node.children.empty()) send_text(text, node.children, longest_wait());
  return text;
}

std::string RankGroup::first_given(std::string_view text) {
  return all_reduce(std::string(text), [](std::string lower, std::string_view higher) {
    return lower.empty() ? std::string(higher) : std::move(lower);
  });
}

std::vector<std::string> RankGroup::all_gather(std::string_view text) {
  return texts_in(all_reduce(run_of(text), join_runs));
}

std::vector<std::string> RankGroup::gather(std::string_view text) {
  return texts_in(reduce(run_of(text), join_runs));
}

std::unique_ptr<RankGroup> RankGroup::subset(std::vector<int> members) {
  std::vector<int> in_job;
  in_job.reserve(members.size());
  for (const int member : members) in_job.push_back(job_ranks_.at(member));
  const auto own = static_cast<int>(std::ranges::find(members, rank_) - members.begin());
  STRATA_CHECK(own < std::ssize(members));
  return std::make_unique<Subset>(*this, std::move(members), own, std::move(in_job));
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
