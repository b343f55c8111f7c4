#pragma once

#include <algorithm>
#include <map>

#include "launcher/launch/hosts.h"

namespace strata::launcher::launch {

// The hosts that a job may use, and when to try those that it has dropped. Times are Unix seconds.
class HostPool {
 public:
  HostPool(std::vector<Host> hosts, int64_t ranks)
      : all_(hosts), kept_(std::move(hosts)), most_ranks_(ranks) {}

  const std::vector<Host>& kept() const { return kept_; }  // spares come last
  int64_t ranks() const { return std::min(count_slots(kept_), most_ranks_); }
  bool is_short() const { return ranks() < most_ranks_; }

  // It is first tried again after `seconds`, which double with each drop of this host.
  void drop(const std::string& name, double now, double seconds);

  // The dropped hosts that are to be tried now. They are due again after `seconds`, unless they answer.
  std::vector<std::string> take_due(double now, double seconds);
  void note_answer(const std::string& name) { dropped_.at(name).has_answered = true; }

  int64_t ranks_with_answering() const;

  // Gives their names. They become spares, unless the job is short of ranks: then the hosts go back to the
  // order of their file, for which the job's layout may be written.
  std::vector<std::string> take_back_answering();

 private:
  struct Dropped {
    double due = 0;
    bool has_answered = false;
  };

  bool has_answered(const Host& host) const;

  std::vector<Host> all_, kept_;
  int64_t most_ranks_;
  std::map<std::string, Dropped> dropped_;
  std::map<std::string, int> drops_;  // how many each host has had
};

}  // namespace strata::launcher::launch
