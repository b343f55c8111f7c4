#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace strata::launcher::launch {

struct Host {
  std::string name;  // empty: this one
  int64_t slots = 0;

  bool operator==(const Host&) const = default;
};

// The text of a host file. Hosts without slots share out evenly the ranks that the others leave. A fault, or
// too few slots, is an InputError that starts with `source`.
std::vector<Host> parse_hosts(std::string_view text, std::string_view source, int64_t ranks);

// The first hosts, with the slots that up to `ranks` ranks take of each. The others are spares.
std::vector<Host> fill_hosts(const std::vector<Host>& hosts, int64_t ranks);

int64_t count_slots(const std::vector<Host>& hosts);

}  // namespace strata::launcher::launch
