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

// How a rank's part of some work ended. The message follows.
constexpr char kDone = 'd', kBadInput = 'i', kFailed = 'f';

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
}

std::string Ranks::describe(int rank) const {
  return fmt::format("rank {} on {}", rank, hosts_[rank].name);
}

void Ranks::run_together(const std::function<void()>& work) {
  vitals().advance();
  if (size() == 1) return work();
  std::string outcome(1, kDone);
  try {
    work();
  } catch (const std::exception& error) {
    outcome = (dynamic_cast<const InputError*>(&error) != nullptr ? kBadInput : kFailed) + explain(error);
  }
  const std::vector<std::string> outcomes = group().all_gather(outcome);

  std::string notices;
  for (const std::string& notice : std::exchange(relay_.notices, {})) notices += notice + '\0';
  std::set<std::string> given;
  int rank = 0;
  for (const std::string& theirs : group().gather(notices)) {
    for (const std::string& notice : split(theirs, '\0')) {
      if (given.insert(notice).second && rank > 0)
        relay_.target.notice(fmt::format("{}: {}", describe(rank), notice));
    }
    ++rank;
  }

  const auto failed = std::find_if(outcomes.begin(), outcomes.end(),
                                   [](const std::string& text) { return text[0] != kDone; });
  if (failed == outcomes.end()) return;
  const bool unanimous = std::count(outcomes.begin(), outcomes.end(), *failed) == size();
  const std::string message =
      (unanimous ? "" : describe(static_cast<int>(failed - outcomes.begin())) + ": ") + failed->substr(1);
  if (failed->front() == kBadInput) throw Shared<InputError>("{}", message);
  throw Shared<Error>("{}", message);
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
