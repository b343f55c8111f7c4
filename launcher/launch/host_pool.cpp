#include "launcher/launch/host_pool.h"

#include <cmath>

namespace strata::launcher::launch {

void HostPool::drop(const std::string& name, double now, double seconds) {
  std::erase_if(kept_, [&](const Host& host) { return host.name == name; });
  dropped_[name] = {now + std::ldexp(seconds, drops_[name]++)};
}

std::vector<std::string> HostPool::take_due(double now, double seconds) {
  std::vector<std::string> names;
  for (auto& [name, dropped] : dropped_) {
    if (dropped.has_answered || now < dropped.due) continue;
    dropped.due = now + seconds;
    names.push_back(name);
  }
  return names;
}

bool HostPool::has_answered(const Host& host) const {
  const auto entry = dropped_.find(host.name);
  return entry != dropped_.end() && entry->second.has_answered;
}

int64_t HostPool::ranks_with_answering() const {
  int64_t slots = count_slots(kept_);
  for (const Host& host : all_) slots += has_answered(host) ? host.slots : 0;
  return std::min(slots, most_ranks_);
}

std::vector<std::string> HostPool::take_back_answering() {
  const bool was_short = is_short();
  std::vector<std::string> names;
  for (const Host& host : all_) {
    if (!has_answered(host)) continue;
    dropped_.erase(names.emplace_back(host.name));
    kept_.push_back(host);
  }
  if (was_short && !names.empty()) {
    kept_ = all_;
    std::erase_if(kept_, [&](const Host& host) { return dropped_.contains(host.name); });
  }
  return names;
}

}  // namespace strata::launcher::launch
