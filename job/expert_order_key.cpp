// parallel.expert_order.

#include "job/key_types.h"

namespace strata::job::key_types {
namespace {

using Orders = std::vector<std::vector<int32_t>>;

std::vector<int32_t> read_permutation(const Setting& list, const std::string& name) {
  const Format<int64_t> format = whole(0, std::ssize(list.items) - 1);
  std::vector<int32_t> order;
  std::vector<bool> is_named(list.items.size());
  for (const Setting& item : list.items) {
    const int64_t expert = read_value(item, fmt::format("{}[{}]", name, order.size()), format);
    if (is_named[expert])
      refuse(item, "{} names expert {} twice. Name each of 0 to {} once.", name, expert, is_named.size() - 1);
    is_named[expert] = true;
    order.push_back(static_cast<int32_t>(expert));
  }
  return order;
}

Setting print_orders(const Orders& orders) {
  Json::Array list;
  for (const std::vector<int32_t>& order : orders) list.emplace_back(Json::Array(order.begin(), order.end()));
  return list.empty() ? Setting{} : from_json(list);
}

}  // namespace

Format<Orders> expert_orders() {
  const auto parse = [](const Setting& value, const PathRules& /*paths*/) -> std::optional<Orders> {
    Orders orders;
    if (means_off(value)) return orders;
    if (value.kind != Setting::Kind::list) return std::nullopt;
    for (const Setting& item : value.items) {
      if (item.kind != Setting::Kind::list) return std::nullopt;
      orders.push_back(read_permutation(item, fmt::format("parallel.expert_order[{}]", orders.size())));
    }
    return orders;
  };
  return {"a list of the experts' numbers for each layer that has any", parse, print_orders};
}

}  // namespace strata::job::key_types
