#include "planner/cluster/cluster_file.h"

#include <algorithm>
#include <cctype>
#include <set>

#include "core/error.h"
#include "core/file.h"
#include "core/text.h"
#include "job/key_types.h"
#include "job/yaml.h"
#include "planner/cluster/catalogue.h"
#include "planner/cluster/quantities.h"

namespace strata::planner {
namespace {

namespace key_types = job::key_types;

constexpr int64_t kMostCardsInNode = 1024;

// Where a card's own figure is not given.
constexpr double kUsualAttentionPart = 0.5;  // of the rate of products
constexpr double kUsualPcieRate = 25e9;

// A kind of figure, and the range in which it is believable.
struct Measure {
  std::optional<double> (*parse)(std::string_view);
  double least, most;
  std::string_view accepts;
};

std::optional<double> parse_size(std::string_view text) {
  const std::optional<int64_t> bytes = job::parse_bytes(text);
  return bytes ? std::optional(static_cast<double>(*bytes)) : std::nullopt;
}

constexpr Measure kSize = {parse_size, 0x1p16, 0x1p56, "a size with its unit, such as 80GiB"};
constexpr Measure kByteRate = {parse_byte_rate, 1e3, 1e16,
                               "a rate with its unit, such as 25GB/s or 200Gbit/s"};
constexpr Measure kFlopRate = {parse_flop_rate, 1e3, 1e19, "a rate with its unit, such as 130TFLOP/s"};
constexpr Measure kLatency = {parse_latency, 0, 10, "a time of up to 10s with its unit, such as 5us"};

// A map that may hold only certain keys, each once. A key without a value, or with `auto`, counts as absent.
class Section {
 public:
  Section(const job::Setting& map, std::string name, const std::vector<std::string>& keys)
      : map_(map), name_(std::move(name)) {
    const std::string title = name_.empty() ? "a cluster file" : name_;
    if (map.kind != job::Setting::Kind::map)
      key_types::refuse(map, "{} takes the keys {}, but is {}.", title, list_of(keys), describe(map));
    for (const job::Setting& item : map.items) {
      if (std::ranges::count(keys, item.name) == 0)
        key_types::refuse(item, "{} is no key of {}. {}", quote(item.name), title,
                          key_types::suggest(item.name, keys));
      if (const job::Setting* first = map.find(item.name); first != &item)
        key_types::refuse(item, "{} is repeated; it was first set at {}. Keep one.", name_of(item.name),
                          first->origin);
    }
  }

  std::string name_of(std::string_view key) const {
    return fmt::format("{}{}{}", name_, name_.empty() ? "" : ".", key);
  }

  const job::Setting* find(std::string_view key) const {
    const job::Setting* value = map_.find(key);
    return value == nullptr || value->is_empty() || value->is_auto() ? nullptr : value;
  }

  void require(std::string_view key, std::string_view advice) const {
    if (find(key) == nullptr) throw InputError("{}: {} is missing. {}.", map_.origin, name_of(key), advice);
  }

  [[noreturn]] void refuse(std::string_view key, std::string_view accepts) const {
    const job::Setting& value = *map_.find(key);
    throw InputError("{}: {} is {}, but it takes {}.", value.origin, name_of(key), describe(value), accepts);
  }

  template <typename T>
  void read(std::string_view key, T& target, const Measure& measure) const {
    const job::Setting* value = find(key);
    if (value == nullptr) return;
    const std::optional<double> figure = measure.parse(value->text);
    if (!figure || *figure < measure.least || *figure > measure.most) refuse(key, measure.accepts);
    target = static_cast<T>(*figure);
  }

  template <typename T, typename Parsed>
  void read(std::string_view key, T& target, const key_types::Format<Parsed>& format) const {
    if (const job::Setting* value = find(key))
      target = static_cast<T>(key_types::read_value(*value, name_of(key), format));
  }

  void read(std::string_view key, std::string& target) const {
    const job::Setting* value = find(key);
    if (value == nullptr) return;
    if (value->kind != job::Setting::Kind::scalar) refuse(key, "a name");
    target = value->text;
  }

 private:
  const job::Setting& map_;
  std::string name_;
};

Card card_named(const job::Setting& value, const std::string& key, Trainer trainer) {
  if (const std::optional<Card> card = find_card(value.text, trainer)) return *card;
  key_types::refuse(value,
                    "{} is {}, which is not in the catalogue. {} A card's figures can also be given inline.",
                    key, describe(value), suggest_card(value.text));
}

void read_arithmetic(const Section& section, const std::string& key, Card::Arithmetic& rates) {
  const double part = rates.products > 0 ? rates.attention / rates.products : kUsualAttentionPart;
  section.read(key, rates.products, kFlopRate);
  if (section.find(key) != nullptr) rates.attention = part * rates.products;
  section.read(key + "_attention", rates.attention, kFlopRate);
}

Card read_card(const job::Setting& value, const std::string& name, Trainer trainer) {
  if (value.kind == job::Setting::Kind::scalar) return card_named(value, name, trainer);
  const Section section(value, name,
                        {"name", "like", "memory", "bf16", "bf16_attention", "fp32", "fp32_attention", "fp8",
                         "memory_bandwidth", "pcie", "link", "link_latency", "launch", "threads"});
  Card card = {.name = "GPU", .pcie_rate = kUsualPcieRate};
  const job::Setting* like = section.find("like");
  if (like != nullptr) card = card_named(*like, section.name_of("like"), trainer);
  section.read("threads", card.threads, key_types::whole(1, 4096));
  if (card.is_cpu()) card.name = "CPU";
  if (like == nullptr) {
    constexpr std::string_view kAdvice = "Give it, or name a card of the catalogue with like";
    if (!card.is_cpu()) section.require("memory", kAdvice);
    section.require("fp32", kAdvice);
    section.require("memory_bandwidth", kAdvice);
  }
  section.read("name", card.name);
  section.read("memory", card.memory_bytes, kSize);
  read_arithmetic(section, "bf16", card.bf16);
  read_arithmetic(section, "fp32", card.fp32);
  section.read("fp8", card.fp8, kFlopRate);
  section.read("memory_bandwidth", card.memory_rate, kByteRate);
  section.read("pcie", card.pcie_rate, kByteRate);
  if (const job::Setting* link = section.find("link"); link != nullptr && key_types::means_off(*link)) {
    card.link_rate = 0;
  } else {
    section.read("link", card.link_rate, kByteRate);
  }
  section.read("link_latency", card.link_latency_seconds, kLatency);
  section.read("launch", card.launch_seconds, kLatency);
  return card;
}

std::vector<Card> read_cards(const Section& node, Trainer trainer) {
  node.require("gpu", "Name a card, such as H100-80GB");
  const job::Setting& value = *node.find("gpu");
  const bool is_list = value.kind == job::Setting::Kind::list;
  size_t count = is_list ? value.items.size() : 1;
  node.read("gpus", count, key_types::whole(1, kMostCardsInNode));
  if (!is_list) return std::vector<Card>(count, read_card(value, node.name_of("gpu"), trainer));
  if (value.items.size() > kMostCardsInNode)
    node.refuse("gpu", fmt::format("at most {} cards", kMostCardsInNode));
  if (count != value.items.size())
    node.refuse("gpus", fmt::format("the length of the list in gpu, which is {}", value.items.size()));
  std::vector<Card> cards;
  cards.reserve(count);
  for (const job::Setting& item : value.items)
    cards.push_back(read_card(item, fmt::format("{}[{}]", node.name_of("gpu"), cards.size()), trainer));
  return cards;
}

void read_hosts(const Section& node, NodeGroup& group) {
  const job::Setting* hosts = node.find("hosts");
  if (hosts == nullptr) return;
  for (const job::Setting& host : hosts->as_list()) {
    if (host.text.empty() || host.text.starts_with('-') || !std::ranges::all_of(host.text, suits_host_name))
      node.refuse("hosts", "a list of host names, made of letters, digits, '.', '-' and '_'");
    group.hosts.push_back(host.text);
  }
  if (node.find("count") == nullptr) group.count = static_cast<int>(group.hosts.size());
  if (group.count != std::ssize(group.hosts))
    node.refuse("hosts", fmt::format("a name for each of the {}", count_of(group.count, "node")));
}

NodeGroup read_node(const Section& node, Trainer trainer) {
  NodeGroup group = {.cards = read_cards(node, trainer)};
  node.read("count", group.count, key_types::whole(1, Cluster::kMostCards));
  read_hosts(node, group);
  for (const Card& card : group.cards) {
    if (card.is_cpu()) node.require("host_memory", "CPU ranks need it");
    group.host_bytes = std::min(group.host_bytes + 2 * card.memory_bytes, static_cast<int64_t>(kSize.most));
  }
  node.read("host_memory", group.host_bytes, kSize);
  node.read("host_bandwidth", group.host_rate, kByteRate);
  node.read("cores", group.cores, key_types::whole(1, 1 << 16));
  node.read("network", group.network_rate, kByteRate);
  node.read("network_latency", group.network_latency_seconds, kLatency);
  node.read("site", group.site);
  if (const job::Setting* value = node.find("nvme"); value != nullptr && !key_types::means_off(*value)) {
    const Section nvme(*value, node.name_of("nvme"), {"read", "write", "size"});
    for (const char* key : {"read", "write"}) nvme.require(key, "Give the disk's rate, such as 5GB/s");
    nvme.read("read", group.nvme.read_rate, kByteRate);
    nvme.read("write", group.nvme.write_rate, kByteRate);
    nvme.read("size", group.nvme.bytes, kSize);
  }
  return group;
}

void read_nodes(const Section& top, Cluster& cluster) {
  const Trainer trainer = top.find("software") != nullptr ? Trainer::published : Trainer::strata;
  top.require("nodes", "List them, as in nodes: [{gpu: H100-80GB, gpus: 8}]");
  const job::Setting& list = *top.find("nodes");
  if (list.kind != job::Setting::Kind::list)
    top.refuse("nodes", "a list, each of whose entries starts with a dash");
  int64_t cards = 0;
  std::set<std::string> hosts;
  for (const job::Setting& item : list.items) {
    const Section node(item, fmt::format("nodes[{}]", cluster.nodes.size()),
                       {"count", "hosts", "gpu", "gpus", "host_memory", "host_bandwidth", "cores", "network",
                        "network_latency", "nvme", "site"});
    const NodeGroup& group = cluster.nodes.emplace_back(read_node(node, trainer));
    if (list.items.size() > 1 || group.count > 1)
      node.require("network", "Give each node's rate, such as 100Gbit/s");
    cards += group.count * std::ssize(group.cards);
    if (cards > Cluster::kMostCards)
      key_types::refuse(item, "the cluster has more than the limit of {} cards.", Cluster::kMostCards);
    for (const Card& card : group.cards) {
      if (card.is_cpu() != cluster.nodes.front().cards.front().is_cpu())
        key_types::refuse(item,
                          "the cluster has both CPU ranks and GPUs, but a job's ranks are all of one kind.");
    }
    for (const std::string& host : group.hosts) {
      if (!hosts.insert(host).second)
        key_types::refuse(item, "the host {} is named twice. Keep one.", quote(host));
    }
    if (group.site != cluster.nodes.front().site)
      top.require("uplink", "Give the rate between the sites, such as 1Gbit/s");
  }
}

}  // namespace

bool suits_host_name(unsigned char letter) {
  return std::isalnum(letter) != 0 || letter == '.' || letter == '-' || letter == '_';
}

Cluster parse_cluster(std::string_view yaml, std::string_view source) {
  job::Setting settings = job::parse_yaml(yaml, source);
  if (settings.kind == job::Setting::Kind::null)
    settings = {.kind = job::Setting::Kind::map, .origin = std::string(source)};
  if (const job::Setting* version = settings.find("version");
      version != nullptr && job::parse_whole(version->text) != kClusterVersion) {
    throw InputError("{}: version is {}, but this Strata reads only cluster files of version {}.",
                     version->origin, describe(*version), kClusterVersion);
  }
  const Section top(settings, "", {"version", "nodes", "uplink", "uplink_latency", "software"});
  Cluster cluster;
  read_nodes(top, cluster);
  top.read("uplink", cluster.uplink_rate, kByteRate);
  top.read("uplink_latency", cluster.uplink_latency_seconds, kLatency);
  if (const job::Setting* value = top.find("software")) {
    const Section software(*value, "software", {"fused_attention", "overlap"});
    software.read("fused_attention", cluster.software.fused_attention, key_types::flag());
    software.read("overlap", cluster.software.overlap, key_types::flag());
  }
  return cluster;
}

Cluster read_cluster(const std::filesystem::path& path) {
  return parse_cluster(read_file(path, job::kMaxYamlBytes), path.string());
}

}  // namespace strata::planner
