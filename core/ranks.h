#pragma once

// The processes of a job, and how they succeed or fail together.

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "core/mpi/world.h"
#include "core/reporter.h"
#include "core/shared_error.h"

namespace strata {

// Methods that are marked "all" must be called by all ranks, in the same order.
class Ranks {
 public:
  // All. A null `world` is this process alone. Keeps references to both.
  Ranks(World* world, Reporter& reporter);

  RankGroup& group() const { return world_ != nullptr ? world_->ranks() : *lone_; }
  int rank() const { return group().rank(); }
  int size() const { return group().size(); }
  bool is_first() const { return rank() == 0; }
  int local_rank() const { return world_ != nullptr ? world_->local_rank() : 0; }

  RankGroup& host_group() const { return *host_group_; }  // the ranks on this one's host
  int host_of(int rank) const { return hosts_[rank].number; }
  std::string describe(int rank) const;  // "rank 3 on node7"

  // For start-up. The first rank's reporter also gets the notices that only other ranks give.
  Reporter& reporter() { return relay_; }

  // All. Runs `work`, which does not communicate, and gives its result. If it throws on any rank, all throw a
  // Shared error with that rank's message.
  template <typename Work>
  auto together(const Work& work) {
    if constexpr (std::is_void_v<decltype(work())>) {
      run_together(work);
    } else {
      std::optional<decltype(work())> result;
      run_together([&] { result.emplace(work()); });
      return *std::move(result);
    }
  }

  // Runs `work`, in which others may be waiting for this rank. An error that they do not share goes to
  // Reporter::failure and ends them all, without unwinding: a stream's destructor would wait for them.
  void or_end_all(const std::function<void()>& work);
  // For that message: "step 7".
  void set_activity(std::string activity) { vitals().set_activity(std::move(activity)); }

  // All. Throws a Shared error, for a failure that a restart would not mend.
  [[noreturn]] void give_up(const std::string& cause);

  Vitals& vitals() { return relay_.vitals; }

  // All. Refuses the job unless every rank has the same `text`. The message has the first line that differs.
  void expect_same(std::string_view topic, const std::string& text, std::string_view advice);

  // All. Each rank's value; see RankGroup::all_gather.
  template <typename Value>
  std::vector<Value> share(const Value& own) {
    std::vector<Value> values;
    for (const std::string& text : group().all_gather(to_message(own)))
      values.push_back(from_message<Value>(text));
    return values;
  }

  // All. The first rank's value.
  template <typename Value>
  Value of_first(const Value& own) {
    return from_message<Value>(group().from_first(to_message(own)));
  }

 private:
  struct Host {
    int number = 0;
    char name[68] = {};
  };

  struct Relay : Reporter {
    Relay(Reporter& target, Vitals& vitals) : target(target), vitals(vitals) {}
    void fact(std::string_view topic, std::string_view text) override;
    void notice(std::string_view text) override;
    void waiting(std::string_view text) override;
    void failure(std::string_view text) override { target.failure(text); }
    void progress(std::string_view task, int64_t done_bytes, int64_t total_bytes) override;

    Reporter& target;
    Vitals& vitals;
    std::vector<std::string> notices;  // since the last call of `together`
  };

  void run_together(const std::function<void()>& work);
  void relay_notices();

  World* world_;
  std::unique_ptr<RankGroup> lone_;
  Vitals lone_vitals_;
  Relay relay_;
  std::vector<Host> hosts_;  // for each rank
  std::unique_ptr<RankGroup> host_group_;
};

// What to tell the user of an error.
std::string explain(const std::exception& error);

}  // namespace strata
