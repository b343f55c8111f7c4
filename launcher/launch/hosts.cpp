#include "launcher/launch/hosts.h"

#include <algorithm>
#include <sstream>

#include "core/error.h"
#include "core/text.h"
#include "job/scalars.h"

namespace strata::launcher::launch {
namespace {

constexpr int64_t kMostSlots = 65536;

// mpirun hands the name to ssh, and splits it at commas and colons.
bool is_host_name(std::string_view name) {
  const auto is_allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("._-@").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  return name.size() < 256 && !name.starts_with('-') && name.find("@-") == std::string_view::npos &&
         std::ranges::all_of(name, is_allowed);
}

// An empty name for a line without a host.
Host parse_line(const std::string& line, const std::string& origin) {
  std::istringstream words(line.substr(0, line.find('#')));
  Host host;
  if (!(words >> host.name)) return host;
  if (!is_host_name(host.name))
    throw InputError("{}: {} is no host name. Write a line such as: node7 slots=8", origin, quote(host.name));
  for (std::string word; words >> word;) {
    const std::string key = to_lower(word.substr(0, word.find('=')));
    const int64_t count = job::parse_whole(word.substr(word.find('=') + 1)).value_or(0);
    if ((key != "slots" && key != "max_slots" && key != "max-slots") || count < 1 || count > kMostSlots)
      throw InputError("{}: {} should be slots=N, with N from 1 to {}.", origin, quote(word), kMostSlots);
    if (key == "slots" || host.slots == 0) host.slots = count;
  }
  return host;
}

}  // namespace

std::vector<Host> parse_hosts(std::string_view text, std::string_view source, int64_t ranks) {
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  if (text.find('\0') != std::string_view::npos)
    throw InputError("{}: it is not UTF-8 text. Save it as UTF-8.", source);
  std::vector<Host> hosts;
  std::istringstream lines{std::string(text)};
  int64_t number = 0;
  for (std::string line;
       std::getline(lines, line, text.find('\n') == std::string_view::npos ? '\r' : '\n');) {
    const Host host = parse_line(line, fmt::format("{}:{}", source, ++number));
    if (host.name.empty()) continue;
    // Batch systems write a host once for each of its slots.
    if (const auto same = std::ranges::find(hosts, host.name, &Host::name); same != hosts.end()) {
      same->slots = std::max<int64_t>(same->slots, 1) + std::max<int64_t>(host.slots, 1);
    } else {
      hosts.push_back(host);
    }
  }
  const int64_t open = std::ranges::count(hosts, 0, &Host::slots), left = ranks - count_slots(hosts);
  int index = 0;
  for (Host& host : hosts) {
    if (host.slots == 0) host.slots = std::max<int64_t>(left / open + (index++ < left % open ? 1 : 0), 1);
  }
  if (count_slots(hosts) < ranks)
    throw InputError("{}: its hosts have {}, and -n asks for {}. Add hosts, or lower -n.", source,
                     count_of(count_slots(hosts), "slot"), ranks);
  return hosts;
}

std::vector<Host> fill_hosts(const std::vector<Host>& hosts, int64_t ranks) {
  std::vector<Host> filled;
  for (auto host = hosts.begin(); host != hosts.end() && ranks > 0; ++host)
    ranks -= filled.emplace_back(Host{host->name, std::min(host->slots, ranks)}).slots;
  return filled;
}

int64_t count_slots(const std::vector<Host>& hosts) {
  int64_t slots = 0;
  for (const Host& host : hosts) slots += host.slots;
  return slots;
}

}  // namespace strata::launcher::launch
