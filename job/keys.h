#pragma once

// The table of job keys. Parsing, defaults, ranges, errors, help, job.yaml and the reference page all read
// it.

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "job/job.h"
#include "job/paths.h"
#include "job/setting.h"

namespace strata::job {

// How a key's text and its member of Job turn into each other.
struct KeyType {
  std::string accepts;  // "a whole number from 1 to 4096"

  // Returns false if the value is not what `accepts` says.
  std::function<bool(const Setting&, const PathRules&, Job&)> read;
  std::function<Setting(const Job&)> write;  // null if the key is not set
  std::function<void(Job&)> reset;

  bool has_members = false;         // its value may be a map, whose members can be overridden singly
  bool members_turn_it_on = false;  // even where the job gives no map
};

struct JobKey {
  std::string_view name;  // "optimizer.lr"
  KeyType type;
  std::string_view meaning;
  bool identifies_job = true;  // false: it says how or where to compute, not what

  std::string_view section() const;  // "optimizer"; empty at the top level
  std::string_view leaf() const;     // "lr"
  Setting default_value() const { return type.write(Job{}); }

  std::string text_in(const Job& job) const { return to_flow_yaml(type.write(job)); }

  // Sets the key in `job`, or throws an InputError that names the value's origin. `auto` means the default.
  void assign(const Setting& value, const PathRules& paths, Job& job) const;
};

// Keys of one section are neighbours.
const std::vector<JobKey>& job_keys();

// Null if there is none.
const JobKey* find_job_key(std::string_view name);

// The groups of keys of which a job sets exactly one.
const std::vector<std::vector<std::string_view>>& alternative_keys();

}  // namespace strata::job
