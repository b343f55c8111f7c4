#include "core/ranks.h"

#include <unistd.h>

#include <algorithm>
#include <new>
#include <set>
#include <sstream>
#include <utility>

#include "core/hash.h"
#include "core/text.h"

namespace strata {
namespace {

// How some ranks' parts of some work ended.
struct Outcome {
  uint64_t digest = 0;  // of the message
  int failed_rank = -1;
  bool is_bad_input = false, is_unanimous = true, has_notices = false;
};

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(std::move(part));
  return parts;
}

}  // namespace

void Ranks::Relay::fact(std::string_view topic, std::string_view text) {
  vitals.is_excused = false;
  vitals.advance();
  target.fact(topic, text);
}

void Ranks::Relay::waiting(std::string_view text) {
  vitals.is_excused = true;
  target.waiting(text);
}

void Ranks::Relay::notice(std::string_view text) {
  notices.emplace_back(text);
  target.notice(text);
}

void Ranks::Relay::progress(std::string_view task, int64_t done_bytes, int64_t total_bytes) {
  vitals.is_excused = false;
  vitals.advance();
  target.progress(task, done_bytes, total_bytes);
}

Ranks::Ranks(World* world, Reporter& reporter)
    : world_(world),
      lone_(lone_rank(0)),
      relay_(reporter, world != nullptr ? world->vitals() : lone_vitals_) {
  Host own = {.number = world != nullptr ? world->host() : 0};
  ::gethostname(own.name, sizeof own.name - 1);
  hosts_ = share(own);
  std::vector<int> here;
  for (int rank = 0; rank < size(); ++rank) {
    if (host_of(rank) == own.number) here.push_back(rank);
  }
  host_group_ = group().subset(std::move(here));
}

std::string Ranks::describe(int rank) const {
  return fmt::format("rank {} on {}", rank, hosts_[rank].name);
}

void Ranks::run_together(const std::function<void()>& work) {
  vitals().advance();
  if (size() == 1) return work();
  Outcome own;
  std::string cause;
  try {
    work();
  } catch (const std::exception& error) {
    cause = explain(error);
    own = {.digest = quick_hash(cause),
           .failed_rank = rank(),
           .is_bad_input = dynamic_cast<const InputError*>(&error) != nullptr};
  }
  own.has_notices = !relay_.notices.empty();
  const Outcome all = group().combine(own, [](const Outcome& lower, const Outcome& higher) {
    Outcome both = lower.failed_rank >= 0 ? lower : higher;
    both.is_unanimous = lower.is_unanimous && higher.is_unanimous && lower.digest == higher.digest;
    both.has_notices = lower.has_notices || higher.has_notices;
    return both;
  });
  if (all.has_notices) relay_notices();

  if (all.failed_rank < 0) return;
  const std::string message = (all.is_unanimous ? "" : describe(all.failed_rank) + ": ") +
                              group().first_given(rank() == all.failed_rank ? cause : "");
  if (all.is_bad_input) throw Shared<InputError>("{}", message);
  throw Shared<Error>("{}", message);
}

// Each travels as "RANK TEXT", for the first rank that gives it.
void Ranks::relay_notices() {
  const auto text_in = [](const std::string& notice) { return notice.substr(notice.find(' ') + 1); };
  const auto add_new = [&](std::string lower, std::string_view higher) {
    std::set<std::string> given;
    for (const std::string& notice : split(lower, '\0')) given.insert(text_in(notice));
    for (const std::string& notice : split(std::string(higher), '\0')) {
      if (given.insert(text_in(notice)).second) lower += notice + '\0';
    }
    return lower;
  };
  std::string own;
  for (const std::string& notice : std::exchange(relay_.notices, {}))
    own += fmt::format("{} {}", rank(), notice) + '\0';
  for (const std::string& notice : split(group().reduce(own, add_new), '\0')) {
    if (const int giver = std::stoi(notice); giver > 0)
      relay_.target.notice(fmt::format("{}: {}", describe(giver), text_in(notice)));
  }
}

void Ranks::or_end_all(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    if (size() == 1 || dynamic_cast<const OnEveryRank*>(&error) != nullptr) {
      if (is_first() && dynamic_cast<const InputError*>(&error) == nullptr) vitals().fail({explain(error)});
      throw;
    }
    const std::string cause =
        fmt::format("{}, in {}: {}", describe(rank()), vitals().activity(), explain(error));
    relay_.target.failure(cause);
    vitals().fail({cause, rank()});
    world_->abort(1);
  }
}

void Ranks::give_up(const std::string& cause) {
  if (is_first()) vitals().fail({.cause = cause, .would_repeat = true});
  throw Shared<Error>("{}", cause);
}

void Ranks::expect_same(std::string_view topic, const std::string& text, std::string_view advice) {
  const std::vector<uint64_t> digests = share(quick_hash(text));
  const auto other = static_cast<int>(
      std::find_if(digests.begin(), digests.end(), [&](uint64_t digest) { return digest != digests[0]; }) -
      digests.begin());
  if (other == size()) return;

  const std::vector<std::string> texts = group().all_gather(is_first() || rank() == other ? text : "");
  std::vector<std::string> first = split(texts[0], '\n'), theirs = split(texts[other], '\n');
  const size_t lines = std::max(first.size(), theirs.size()) + 1;
  first.resize(lines);
  theirs.resize(lines);
  const auto [a, b] = std::mismatch(first.begin(), first.end() - 1, theirs.begin());
  throw Shared<InputError>("The ranks disagree on {}: {} has {}, but {} has {}. {}", topic, describe(0),
                           quote(*a), describe(other), quote(*b), advice);
}

std::string explain(const std::exception& error) {
  if (dynamic_cast<const std::bad_alloc*>(&error) == nullptr) return error.what();
  return "Out of memory. Free some, or set memory.host to what is free.";
}

}  // namespace strata
