#include "engine/folder/routing_record.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/file.h"
#include "core/json_fields.h"

namespace strata::engine {
namespace {

constexpr int64_t kRoutingFormat = 1;

// The mean is plain up to so many steps, and from then on forgets the earlier ones at that rate.
constexpr int64_t kRememberedSteps = 100;

constexpr double kMostCount = 1e15;

}  // namespace

RoutingRecord RoutingRecord::read(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / kName;
  if (!path_exists(path)) return {};
  const Json json = Json::read(path);
  const auto require = [&](bool holds) {
    if (!holds) throw InputError("{}: this version of Strata did not write it.", path.string());
  };
  const auto count_in = [&](const Json& value) {
    const double count = value.integer() != nullptr ? static_cast<double>(*value.integer())
                         : value.real() != nullptr  ? *value.real()
                                                    : -1;
    require(count >= 0 && count <= kMostCount);
    return count;
  };
  require(count_in(member_at(json, "format")) == kRoutingFormat);
  RoutingRecord record = {std::llround(count_in(member_at(json, "step"))),
                          std::llround(count_in(member_at(json, "steps")))};
  for (const Json& layer : items_at(json, "layers")) {
    record.layers.push_back(std::llround(count_in(member_at(layer, "layer"))));
    std::vector<double>& own = record.tokens.emplace_back();
    for (const Json& count : items_at(layer, "tokens")) own.push_back(count_in(count));
  }
  return record;
}

void RoutingRecord::write(const std::filesystem::path& folder) const {
  Json::Array all;
  for (size_t number = 0; number < layers.size(); ++number) {
    Json::Array counts;
    for (const double count : tokens[number]) counts.emplace_back(std::round(count * 100) / 100);
    all.emplace_back(Json::Object{{"layer", layers[number]}, {"tokens", counts}});
  }
  const Json json =
      Json::Object{{"format", kRoutingFormat}, {"step", step}, {"steps", steps}, {"layers", all}};
  write_file_atomically(folder / kName, json.dump() + '\n');
}

void RoutingRecord::add(const StepMetrics& metrics) {
  const std::vector<Routing::Layer>& routed = metrics.routing.layers;
  if (routed.empty() || metrics.skipped) return;
  const auto is_for = [](const std::vector<double>& own, const Routing::Layer& layer) {
    return own.size() == layer.tokens.size();
  };
  if (!std::ranges::equal(tokens, routed, is_for)) {
    *this = {};
    for (const Routing::Layer& layer : routed) {
      layers.push_back(layer.number);
      tokens.emplace_back(layer.tokens.size());
    }
  }
  step = metrics.step;
  const auto weight = 1 / static_cast<double>(std::min(++steps, kRememberedSteps));
  for (size_t number = 0; number < routed.size(); ++number) {
    for (size_t expert = 0; double& mean : tokens[number])
      mean += weight * (static_cast<double>(routed[number].tokens[expert++]) - mean);
  }
}

}  // namespace strata::engine
