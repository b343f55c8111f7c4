// parallel.stages.

#include <algorithm>

#include "core/text.h"
#include "job/key_types.h"

namespace strata::job::key_types {
namespace {

constexpr double kMostShare = 1e6;

Format<double> stage_share() {
  const auto parse = [](const Setting& value, const PathRules& /*paths*/) {
    const double number = parse_real(value.text).value_or(-1);
    return number == 0 || (number >= Job::Stage::kLeastShare && number <= kMostShare) ? std::optional(number)
                                                                                      : std::nullopt;
  };
  return {fmt::format("0, or a number from {} to {}", Job::Stage::kLeastShare, kMostShare), parse};
}

// A single value is a list of one.
template <typename T>
std::vector<T> read_list(const Setting& value, const std::string& name, const Format<T>& format) {
  if (value.kind != Setting::Kind::list) return {read_value(value, name, format)};
  std::vector<T> values;
  values.reserve(value.items.size());
  for (const Setting& item : value.items)
    values.push_back(read_value(item, fmt::format("{}[{}]", name, values.size()), format));
  return values;
}

Job::Stage read_stage(const Setting& map, const std::string& name) {
  const std::vector<std::string> members = {"layers", "ranks", "tensor", "batch_shares", "state_shares"};
  Job::Stage stage;
  for (const Setting& value : map.items) {
    const std::string member = name + "." + value.name;
    if (std::ranges::count(members, value.name) == 0)
      refuse(value, "{} is no key of {}. {}", quote(value.name), name, suggest(value.name, members));
    check_not_repeated(map, value, name);
    if (value.is_auto() || value.is_empty()) continue;
    if (value.name == "layers") stage.layers = read_value(value, member, whole(0, kMostRanks));
    if (value.name == "ranks") stage.ranks = read_list(value, member, whole(0, kMostRanks - 1));
    if (value.name == "tensor") stage.tensor = read_value(value, member, whole(1, kMostRanks));
    if (value.name == "batch_shares") stage.batch_shares = read_list(value, member, stage_share());
    if (value.name == "state_shares") stage.state_shares = read_list(value, member, stage_share());
  }
  if (stage.ranks.empty()) refuse(map, "{} has no ranks. List them, as in ranks: [0, 1].", name);
  return stage;
}

Setting print_stages(const std::vector<Job::Stage>& stages) {
  Json::Array list;
  for (const Job::Stage& stage : stages) {
    Json members = Json::Object{};
    if (stage.layers) members.set("layers", *stage.layers);
    members.set("ranks", Json::Array(stage.ranks.begin(), stage.ranks.end()));
    members.set("tensor", stage.tensor);
    if (!stage.batch_shares.empty())
      members.set("batch_shares", Json::Array(stage.batch_shares.begin(), stage.batch_shares.end()));
    if (!stage.state_shares.empty())
      members.set("state_shares", Json::Array(stage.state_shares.begin(), stage.state_shares.end()));
    list.push_back(std::move(members));
  }
  return list.empty() ? Setting{} : from_json(list);
}

}  // namespace

Format<std::vector<Job::Stage>> stage_list() {
  const auto parse = [](const Setting& value,
                        const PathRules& /*paths*/) -> std::optional<std::vector<Job::Stage>> {
    std::vector<Job::Stage> stages;
    if (means_off(value)) return stages;
    if (value.kind != Setting::Kind::list) return std::nullopt;
    for (const Setting& item : value.items) {
      if (item.kind != Setting::Kind::map) return std::nullopt;
      stages.push_back(read_stage(item, fmt::format("parallel.stages[{}]", stages.size())));
    }
    return stages;
  };
  return {"a list of {layers, ranks, tensor, batch_shares, state_shares}", parse, print_stages};
}

}  // namespace strata::job::key_types
