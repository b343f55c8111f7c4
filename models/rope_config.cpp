#include "models/rope_config.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace strata::models {
namespace {

constexpr std::string_view kContext = "original_max_position_embeddings";
constexpr std::string_view kShare = "partial_rotary_factor";
constexpr double kTurn = 2 * std::numbers::pi;

// Slows each frequency by `factor`, apart from the share of it that `kept_share(index)` leaves as it is.
template <typename Share>
void stretch(RopeSpec& rope, double factor, const Share& kept_share) {
  for (size_t i = 0; i < rope.frequencies.size(); ++i) {
    const double kept = std::clamp<double>(kept_share(i), 0, 1);
    rope.frequencies[i] = static_cast<float>(rope.frequencies[i] * (kept + (1 - kept) / factor));
  }
}

void scale_llama3(RopeSpec& rope, const ConfigReader& scaling, double context) {
  const double low = scaling.positive("low_freq_factor");
  const double high = scaling.positive("high_freq_factor");
  if (high <= low) throw scaling.error("high_freq_factor", "must be above low_freq_factor.");
  stretch(rope, scaling.positive("factor"), [&](size_t i) {
    const double turns = context * rope.frequencies[i] / kTurn;
    return (turns - low) / (high - low);
  });
}

void scale_yarn(RopeSpec& rope, const ConfigReader& scaling, double base, double size, double context,
                double max_positions) {
  const double factor = scaling.is_null("factor") ? max_positions / context : scaling.positive("factor");
  const auto pair_that_turns = [&](std::string_view key, double fallback) {
    const double turns = scaling.real(key, 0);
    return size * std::log(context / ((turns > 0 ? turns : fallback) * kTurn)) / (2 * std::log(base));
  };
  double low = pair_that_turns("beta_fast", 32);
  double high = pair_that_turns("beta_slow", 1);
  if (scaling.flag("truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, size - 1);
  const double span = high == low ? 0.001 : high - low;
  stretch(rope, factor, [&](size_t i) { return 1 - (static_cast<double>(i) - low) / span; });

  const auto gain = [&](double weight) { return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1; };
  const double above = scaling.real("mscale", 0);
  const double below = scaling.real("mscale_all_dim", 0);
  const double usual = above > 0 && below > 0 ? gain(above) / gain(below) : gain(1);
  rope.amplitude = static_cast<float>(scaling.positive("attention_factor", usual));
}

// `powers` are the inverses of the plain frequencies.
void scale_long(RopeSpec& rope, const ConfigReader& scaling, const std::vector<float>& powers,
                double max_positions) {
  for (const auto& [key, frequencies] :
       {std::pair("short_factor", &rope.frequencies), std::pair("long_factor", &rope.long_frequencies)}) {
    const std::vector<double> factors = scaling.positives(key, std::ssize(powers));
    frequencies->resize(powers.size());
    for (size_t i = 0; i < powers.size(); ++i)
      (*frequencies)[i] = 1 / (static_cast<float>(factors[i]) * powers[i]);
  }
  const auto context = static_cast<double>(rope.context);
  const double factor = scaling.positive("factor", max_positions / context);
  rope.amplitude = static_cast<float>(scaling.positive(
      "attention_factor", factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(context))));
}

// Only the fastest pairs turn.
void scale_proportional(RopeSpec& rope, const ConfigReader& scaling, double size) {
  const double share = scaling.real(kShare, 1);
  if (share > 1) throw scaling.error(kShare, "must be at most 1.");
  stretch(rope, scaling.positive("factor", 1), [](size_t /*i*/) { return 0; });
  std::fill(rope.frequencies.begin() + static_cast<int64_t>(share * size / 2), rope.frequencies.end(), 0.0F);
}

void refuse_variants(const ConfigReader& config, const RopeRules& rules, bool is_proportional = false) {
  if (!rules.may_be_partial && !is_proportional && config.real(kShare, 1) != 1) {
    throw config.unsupported(kShare, "RoPE must cover the whole head.");
  }
  if (config.flag("rope_interleaved", false)) {
    throw config.unsupported("rope_interleaved", "RoPE must pair the two halves of a head.");
  }
  if (rules.has_grid) config.find("mrope_interleaved");
  for (const std::string_view key : {"full_attention", "sliding_attention", "mrope_section"}) {
    if (config.find(key) != nullptr && !(rules.has_grid && key == "mrope_section"))
      throw config.unsupported(key, "In this family one RoPE serves every layer and position.");
  }
}

// The values of a RoPE, wherever the config has them.
struct RopeKeys {
  std::optional<ConfigReader> scaling;
  double base = 0;
  double share = 1;  // of each head
  int64_t context = 0;
};

const char* type_key_of(const ConfigReader& scaling) {
  const bool has_older_key = scaling.find("type") != nullptr;
  return scaling.find("rope_type") == nullptr && has_older_key ? "type" : "rope_type";
}

std::string type_of(const std::optional<ConfigReader>& scaling) {
  return scaling ? scaling->text(type_key_of(*scaling), "default") : "default";
}

RopeSpec make_rope(const ConfigReader& config, const RopeKeys& keys, const RopeRules& rules) {
  if (keys.base <= 1) throw config.error("rope_theta", "must be above 1.");
  const double size = std::floor(static_cast<double>(rules.head_size) * keys.share);
  if (keys.share > 1 || size < 1)
    throw config.error(
        kShare, fmt::format("comes to {}, which is no part of a head of {}.", keys.share, rules.head_size));

  RopeSpec rope;
  std::vector<float> powers;
  for (int64_t i = 0; i < static_cast<int64_t>(size); i += 2) {
    powers.push_back(
        std::pow(static_cast<float>(keys.base), static_cast<float>(i) / static_cast<float>(size)));
    rope.frequencies.push_back(1 / powers.back());
  }
  const std::string type = type_of(keys.scaling);
  if (!keys.scaling || type == "default") return rope;

  const ConfigReader& scaling = *keys.scaling;
  const auto most = static_cast<double>(rules.max_positions), context = static_cast<double>(keys.context);
  if (rules.is_long) {
    if (type != "longrope" && type != "su" && type != "yarn")
      throw scaling.unsupported(type_key_of(scaling), "In this family it has default and longrope.");
    rope.context = keys.context;
    scale_long(rope, scaling, powers, most);
  } else if (type == "linear") {
    stretch(rope, scaling.positive("factor"), [](size_t /*i*/) { return 0; });
  } else if (type == "llama3") {
    scale_llama3(rope, scaling, context);
  } else if (type == "yarn") {
    // `transformers` would give the last pair another's share of the stretch, or fail.
    if (std::fmod(size, 2) != 0)
      throw scaling.error(
          type_key_of(scaling),
          fmt::format("is yarn, which needs an even number of rotated elements, but {} leaves {}.", kShare,
                      size));
    scale_yarn(rope, scaling, keys.base, size, context, most);
  } else if (type == "proportional" && !rules.may_be_partial) {
    scale_proportional(rope, scaling, size);
  } else {
    throw scaling.unsupported(type_key_of(scaling), "It has default, linear, llama3 and yarn.");
  }
  return rope;
}

}  // namespace

RopeSpec read_rope(const ConfigReader& config, const RopeRules& rules) {
  const std::optional<ConfigReader> newer = config.section("rope_parameters");
  const std::optional<ConfigReader> older = config.section("rope_scaling");
  const std::optional<ConfigReader>& scaling = older ? older : newer;
  refuse_variants(config, rules);
  RopeKeys keys = {scaling, config.positive("rope_theta", rules.usual_base), config.real(kShare, 1)};
  if (scaling) {
    refuse_variants(*scaling, rules);
    keys.base = scaling->positive("rope_theta", keys.base);
    keys.share = scaling->real(kShare, keys.share);
    keys.context =
        config.size(kContext, scaling->size(kContext, rules.max_positions, kMaxPositions), kMaxPositions);
  }
  RopeSpec rope = make_rope(config, keys, rules);
  if (!rules.grows_queries) return rope;
  if (!scaling) throw config.error("rope_parameters", "must give llama_4_scaling_beta.");
  rope.query_growth = static_cast<float>(scaling->real("llama_4_scaling_beta"));
  const bool is_scaled = type_of(scaling) == "yarn" || type_of(scaling) == "llama3";
  rope.context = is_scaled ? keys.context : scaling->size(kContext, {}, kMaxPositions);
  return rope;
}

RopeSpec read_layer_rope(const ConfigReader& config, std::string_view layer_type, std::string_view base_key,
                         const RopeRules& rules) {
  const std::optional<ConfigReader> newer = config.section("rope_parameters");
  const std::optional<ConfigReader> older = config.section("rope_scaling");
  refuse_variants(config, rules);
  if (newer && older)
    throw config.error("rope_scaling", "is set beside rope_parameters. Keep one of the two.");
  // `transformers` 4 obeys it and 5 does not.
  if (older && type_key_of(*older) == std::string_view("type"))
    throw older->error("type", "must be spelt rope_type in this family.");
  for (const auto& [key, value] : newer ? newer->members() : Json::Object()) {
    if (key != "full_attention" && key != "sliding_attention")
      throw newer->error(
          key, "is no type of layer. In this family the sections are full_attention and sliding_attention.");
    newer->section(key);
  }

  RopeKeys keys = {.scaling = newer                            ? newer->section(layer_type)
                              : layer_type == "full_attention" ? older
                                                               : std::nullopt,
                   .base = base_key.empty() ? rules.usual_base : config.positive(base_key, rules.usual_base)};
  if (const std::optional<ConfigReader>& scaling = keys.scaling) {
    refuse_variants(*scaling, rules, type_of(scaling) == "proportional");
    // `transformers` looks for it a level higher.
    if (!scaling->flag("truncate", true))
      throw scaling->unsupported("truncate", "In this family it must be true.");
    keys.base = scaling->positive("rope_theta", keys.base);
    keys.context = scaling->size(kContext, rules.max_positions, kMaxPositions);
  }
  return make_rope(config, keys, rules);
}

}  // namespace strata::models
