#include "models/layers/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace strata::models {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// Slows each frequency by `factor`, apart from the share of it that `kept_share(index)` leaves as it is.
template <typename Share>
void stretch(Rope& rope, double factor, const Share& kept_share) {
  for (size_t i = 0; i < rope.frequencies.size(); ++i) {
    const double kept = std::clamp<double>(kept_share(i), 0, 1);
    rope.frequencies[i] = static_cast<float>(rope.frequencies[i] * (kept + (1 - kept) / factor));
  }
}

void scale_llama3(Rope& rope, const ConfigReader& scaling, double context) {
  const double low = scaling.positive("low_freq_factor");
  const double high = scaling.positive("high_freq_factor");
  if (high <= low) throw scaling.error("high_freq_factor", "must be above low_freq_factor.");
  stretch(rope, scaling.positive("factor"), [&](size_t i) {
    const double turns = context * rope.frequencies[i] / kTurn;
    return (turns - low) / (high - low);
  });
}

void scale_yarn(Rope& rope, const ConfigReader& scaling, double base, double context, double max_positions) {
  const double factor = scaling.is_null("factor") ? max_positions / context : scaling.positive("factor");
  const auto size = static_cast<double>(rope.head_size());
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

void refuse_variants(const ConfigReader& config) {
  if (config.real("partial_rotary_factor", 1) != 1) {
    throw config.unsupported("partial_rotary_factor", "RoPE must cover the whole head.");
  }
  if (config.flag("rope_interleaved", false)) {
    throw config.unsupported("rope_interleaved", "RoPE must pair the two halves of a head.");
  }
  for (const char* key : {"full_attention", "sliding_attention", "mrope_section"}) {
    if (config.find(key) != nullptr)
      throw config.unsupported(key, "One RoPE must serve every layer and position.");
  }
}

}  // namespace

Rope Rope::read(const ConfigReader& config, int64_t head_size, int64_t max_positions, double usual_base) {
  const std::optional<ConfigReader> newer = config.section("rope_parameters");
  const std::optional<ConfigReader> older = config.section("rope_scaling");
  const std::optional<ConfigReader>& scaling = older ? older : newer;
  refuse_variants(config);
  if (scaling) refuse_variants(*scaling);

  double base = config.positive("rope_theta", usual_base);
  if (scaling) base = scaling->positive("rope_theta", base);
  if (base <= 1) throw config.error("rope_theta", "must be above 1.");

  Rope rope;
  for (int64_t i = 0; i < head_size; i += 2) {
    const float exponent = static_cast<float>(i) / static_cast<float>(head_size);
    rope.frequencies.push_back(1 / std::pow(static_cast<float>(base), exponent));
  }
  if (!scaling) return rope;

  const bool has_older_key = scaling->find("type") != nullptr;
  const char* type_key = scaling->find("rope_type") == nullptr && has_older_key ? "type" : "rope_type";
  const std::string type = scaling->text(type_key, "default");
  constexpr std::string_view kContext = "original_max_position_embeddings";
  const auto most = static_cast<double>(max_positions);
  const auto context = static_cast<double>(
      config.size(kContext, scaling->size(kContext, max_positions, kMaxPositions), kMaxPositions));
  if (type == "linear") {
    stretch(rope, scaling->positive("factor"), [](size_t /*i*/) { return 0; });
  } else if (type == "llama3") {
    scale_llama3(rope, *scaling, context);
  } else if (type == "yarn") {
    scale_yarn(rope, *scaling, base, context, most);
  } else if (type != "default") {
    throw scaling->unsupported(type_key, "It has default, linear, llama3 and yarn.");
  }
  return rope;
}

std::vector<float> Rope::table(int64_t positions) const {
  const int64_t half = head_size() / 2;
  std::vector<float> table(positions * head_size());
  for (int64_t position = 0; position < positions; ++position) {
    float* row = &table[position * head_size()];
    for (int64_t i = 0; i < half; ++i) {
      const float angle = static_cast<float>(position) * frequencies[i];
      row[i] = amplitude * std::cos(angle);
      row[half + i] = amplitude * std::sin(angle);
    }
  }
  return table;
}

}  // namespace strata::models
