#include <fmt/format.h>

#include <algorithm>

#include "job/key_types.h"
#include "planner/cluster/cluster_file.h"
#include "planner/cluster/quantities.h"

namespace strata::planner {
namespace {

std::string yaml_text(const std::string& text) {
  return to_flow_yaml(job::Setting::quoted(text));
}

std::string to_yaml(const Card& card, std::string_view indent) {
  std::string text = fmt::format("{{name: {},\n{} ", yaml_text(card.name), indent);
  if (card.is_cpu()) text += fmt::format("threads: {}, ", card.threads);
  if (card.memory_bytes > 0) text += fmt::format("memory: {}, ", job::print_bytes(card.memory_bytes));
  text += fmt::format("memory_bandwidth: {}, launch: {},", print_byte_rate(card.memory_rate),
                      print_latency(card.launch_seconds));
  if (!card.is_cpu()) text += fmt::format(" pcie: {},", print_byte_rate(card.pcie_rate));
  if (card.link_rate > 0)
    text += fmt::format(" link: {}, link_latency: {},", print_byte_rate(card.link_rate),
                        print_latency(card.link_latency_seconds));
  text += fmt::format("\n{} ", indent);
  if (card.fp8 > 0) text += fmt::format("fp8: {}, ", print_flop_rate(card.fp8));
  if (card.bf16.products > 0)
    text += fmt::format("bf16: {}, bf16_attention: {}, ", print_flop_rate(card.bf16.products),
                        print_flop_rate(card.bf16.attention));
  return text + fmt::format("fp32: {}, fp32_attention: {}}}", print_flop_rate(card.fp32.products),
                            print_flop_rate(card.fp32.attention));
}

std::string to_yaml(const NodeGroup& group) {
  std::string text = fmt::format("  - count: {}\n", group.count);
  const auto add = [&](std::string_view key, const std::string& value) {
    text += fmt::format("    {}: {}\n", key, value);
  };
  if (!group.hosts.empty())
    add("hosts", to_flow_yaml(job::from_json(Json::Array(group.hosts.begin(), group.hosts.end()))));
  if (!group.site.empty()) add("site", yaml_text(group.site));
  add("gpus", std::to_string(group.cards.size()));
  if (std::ranges::count(group.cards, group.cards.front()) == std::ssize(group.cards)) {
    add("gpu", to_yaml(group.cards.front(), "         "));
  } else {
    text += "    gpu:\n";
    for (const Card& card : group.cards) text += fmt::format("      - {}\n", to_yaml(card, "        "));
  }
  add("host_memory", job::print_bytes(group.host_bytes));
  add("host_bandwidth", print_byte_rate(group.host_rate));
  if (group.cores > 0) add("cores", std::to_string(group.cores));
  if (group.network_rate > 0) {
    add("network", print_byte_rate(group.network_rate));
    add("network_latency", print_latency(group.network_latency_seconds));
  }
  if (const Disk& disk = group.nvme; disk.read_rate > 0) {
    add("nvme", fmt::format("{{read: {}, write: {}{}}}", print_byte_rate(disk.read_rate),
                            print_byte_rate(disk.write_rate),
                            disk.bytes > 0 ? ", size: " + job::print_bytes(disk.bytes) : ""));
  }
  return text;
}

}  // namespace

std::string to_yaml(const Cluster& cluster) {
  std::string text = fmt::format("version: {}\nnodes:\n", kClusterVersion);
  for (const NodeGroup& group : cluster.nodes) text += to_yaml(group);
  if (cluster.uplink_rate > 0)
    text += fmt::format("uplink: {}\nuplink_latency: {}\n", print_byte_rate(cluster.uplink_rate),
                        print_latency(cluster.uplink_latency_seconds));
  if (const Software& software = cluster.software; !software.fused_attention || !software.overlap)
    text += fmt::format("software: {{fused_attention: {}, overlap: {}}}\n", software.fused_attention,
                        software.overlap);
  return text;
}

}  // namespace strata::planner
