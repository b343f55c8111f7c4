#include "engine/setup/rope_scaling.h"

#include <algorithm>
#include <cmath>

#include "core/json_fields.h"
#include "job/yaml.h"
#include "models/build_model.h"

namespace strata::engine {
namespace {

constexpr std::string_view kPositions = "max_position_embeddings";
constexpr std::string_view kFirstPositions = "original_max_position_embeddings";

// The members that belong to one type of scaling. Others, such as rope_theta, outlast a change of type.
const std::vector<std::string_view> kMembersOfScaling = {
    "factor",         kFirstPositions, "attention_factor", "beta_fast",        "beta_slow",    "mscale",
    "mscale_all_dim", "truncate",      "low_freq_factor",  "high_freq_factor", "short_factor", "long_factor"};

bool is_section(const Json& value) {
  return value.object() != nullptr && !value.object()->empty();
}

Json text_part(const Json& config) {
  return config.find("text_config") != nullptr ? *config.find("text_config") : config;
}

// The text model's part of `config`, which states the RoPE that its family would imply.
Json with_default_rope(const Model& model, const Json& config) {
  Json text = text_part(config);
  if (const Json& implied = model.config_use.default_rope; !implied.is_null() &&
                                                           text.find("rope_parameters") == nullptr &&
                                                           !is_section(member_at(text, "rope_scaling")))
    text.set("rope_parameters", implied);
  return text;
}

std::string rope_type_in(const Json& section, std::string_view fallback = "default") {
  return std::string(text_at(section, "rope_type", text_at(section, "type", fallback)));
}

// These slow every frequency alike, and their configs do not say how many positions there were at first.
bool is_linear(std::string_view type) {
  return type == "linear" || type == "proportional";
}

// The scaling that a text model's config has. Where layers differ, it is that of full attention.
struct StatedScaling {
  StatedScaling(const Json& text, int64_t positions)
      : is_newer(!is_section(member_at(text, "rope_scaling")) &&
                 is_section(member_at(text, "rope_parameters"))) {
    const Json& outer = member_at(text, is_newer ? "rope_parameters" : "rope_scaling");
    is_nested = outer.find("full_attention") != nullptr || outer.find("sliding_attention") != nullptr;
    if (const Json& own = is_nested ? member_at(outer, "full_attention") : outer; is_section(own))
      members = own;
    type = rope_type_in(members);
    factor = type == "default" ? 1 : number_at(members, "factor", 1);
    const double implied = static_cast<double>(positions) / (is_linear(type) ? factor : 1);
    first_positions = number_at(text, kFirstPositions, number_at(members, kFirstPositions, implied));
  }

  // A family with a scaling by default would take null for that one.
  void write(Json section, bool has_default, Json& text) const {
    if (is_nested) {
      Json by_layer = member_at(text, "rope_parameters");
      by_layer.set("full_attention", std::move(section));
      return text.set("rope_parameters", std::move(by_layer));
    }
    if (is_newer) return text.set("rope_parameters", std::move(section));
    // `transformers` 4 looks for the base only at the top.
    if (const Json* base = section.find("rope_theta")) text.set("rope_theta", *base);
    const bool says_nothing = !has_default && rope_type_in(section) == "default" &&
                              !is_section(without(section, {"rope_type", "type", "rope_theta"}));
    text.set("rope_scaling", says_nothing ? Json() : without(section, {"rope_theta"}));
  }

  bool is_newer, is_nested = false;
  Json members = Json::Object{};
  std::string type;
  double factor = 1;
  double first_positions = 0;  // before any scaling
};

Json scale_text_config(const Json& asked, int64_t positions, bool has_default, Json text) {
  const StatedScaling stated(text, positions);
  const std::string type = rope_type_in(asked, stated.type);
  Json section = type == stated.type ? stated.members : without(stated.members, kMembersOfScaling);
  const Json given = without(asked, {"type", kPositions, kFirstPositions});
  for (const auto& [key, value] : *given.object()) section.set(key, value);
  // Phi-3's config in `transformers` 4 refuses any further member.
  if (section.find("type") == nullptr || section.find("rope_type") != nullptr) section.set("rope_type", type);
  if (section.find("type") != nullptr) section.set("type", type);

  const double first = number_at(asked, kFirstPositions, stated.first_positions);
  if (type == "yarn" || type == "llama3")
    section.set(kFirstPositions, static_cast<int64_t>(std::llround(first)));
  if (text.find(kFirstPositions) != nullptr)
    text.set(kFirstPositions, static_cast<int64_t>(std::llround(first)));
  if (asked.find("factor") != nullptr) {
    const int64_t stretched = std::llround(std::clamp(first * number_at(asked, "factor", 1), 1.0, 0x1p62));
    // Llama 3.1 has twice the positions that its factor gives.
    positions = type == "llama3" ? std::max(positions, stretched) : stretched;
  }
  text.set(kPositions, asked.find(kPositions) != nullptr ? *asked.find(kPositions) : Json(positions));
  stated.write(std::move(section), has_default, text);
  return text;
}

// The least whole factor that reaches `length`, in the type that the model has, or else in YaRN.
Json scaling_for(const Model& model, int64_t length) {
  const StatedScaling stated(with_default_rope(model, model.config), model.max_positions);
  // Phi-3 has only LongRoPE, whose factors come from a search.
  if (model.family == "phi3") return Json::Object{{std::string(kPositions), length}};
  const double factor = std::max(static_cast<double>(length) / stated.first_positions, stated.factor);
  const std::string type = stated.type != "default" ? stated.type : "yarn";
  return Json::Object{{"rope_type", type}, {"factor", static_cast<int64_t>(std::ceil(factor))}};
}

std::string as_flow(const Json& value) {
  return job::to_flow_yaml(job::from_json(value));
}

// PEFT builds the base model from the base's own config.
std::string advise_on_adapter(const Json& scaled_config) {
  const Json text = text_part(scaled_config);
  const char* section = is_section(member_at(text, "rope_scaling")) || text.find("rope_parameters") == nullptr
                            ? "rope_scaling"
                            : "rope_parameters";
  return fmt::format(
      "An adapter cannot carry a RoPE scaling, so with model.lora its base must have that: train on a copy "
      "of the "
      "model's folder whose config.json has \"{}\": {} and \"{}\": {}{}.",
      section, member_at(text, section).dump(), kPositions, member_at(text, kPositions).dump(),
      scaled_config.find("text_config") != nullptr ? " in its text_config" : "");
}

void check_scaling(const Job& job, const Model& model) {
  const Json asked = job.model.rope_scaling;
  const std::string key = job.locate("model.rope_scaling");
  if (model.ropes.empty() || !model.architecture->position_embedding.empty())
    throw InputError("{} is set, but this model's positions do not come from RoPE. Remove it.", key);
  const StatedScaling stated(with_default_rope(model, model.config), model.max_positions);
  if (asked.find("factor") != nullptr && rope_type_in(asked, stated.type) == "default")
    throw InputError("{} has a factor, which needs a rope_type such as yarn or linear.", key);
  if (const Json* first = asked.find(kFirstPositions);
      first != nullptr && (first->integer() == nullptr || *first->integer() < 1))
    throw InputError("{}.{} is {}, but it takes a whole number above 0.", key, kFirstPositions,
                     first->dump());
}

}  // namespace

Json with_rope_scaling(const Job& job, const Model& model, Json config) {
  if (job.model.rope_scaling.empty()) return config;
  const auto positions = static_cast<int64_t>(
      number_at(text_part(config), kPositions, static_cast<double>(model.max_positions)));
  Json text = scale_text_config(job.model.rope_scaling, positions, !model.config_use.default_rope.is_null(),
                                with_default_rope(model, config));
  if (config.find("text_config") == nullptr) return text;
  config.set("text_config", std::move(text));
  return config;
}

Json with_rope_of(const Model& model, Json config) {
  const Json trained = text_part(model.config);
  Json text = text_part(config);
  for (const std::string_view key :
       {kPositions, kFirstPositions, {"rope_scaling"}, {"rope_parameters"}, {"rope_theta"}}) {
    if (const Json* value = trained.find(key)) {
      text.set(key, *value);
    } else {
      text = without(text, {key});
    }
  }
  if (config.find("text_config") == nullptr) return text;
  config.set("text_config", std::move(text));
  return config;
}

Model apply_rope_scaling(const Job& job, const Model& model, Purpose purpose,
                         std::span<const Family> families) {
  check_scaling(job, model);
  Reporter silent;  // the config has had its notices
  Model scaled =
      models::build_model(with_rope_scaling(job, model, model.config), job.locate("model.rope_scaling"),
                          models::ConfigOrigin::run, silent, families);
  if (job.model.lora && purpose == Purpose::train && scaled.ropes != model.ropes)
    throw InputError("{} is set. {}", job.locate("model.rope_scaling"), advise_on_adapter(scaled.config));
  return scaled;
}

std::string advise_on_positions(const Job& job, const Model& model, int64_t length) {
  const Json scaling = scaling_for(model, length);
  if (job.model.lora && scaling.find("factor") != nullptr) {
    Job scaled = job;
    scaled.model.rope_scaling = *scaling.object();
    return advise_on_adapter(with_rope_scaling(scaled, model, model.config));
  }
  const std::string override = fmt::format("'model.rope_scaling={}'", as_flow(scaling));
  if (!job.model.from.empty()) return fmt::format("To give it more, set {}.", override);
  return fmt::format("For a new run, raise {} in model.config to {}. For one that has begun, set {}.",
                     kPositions, length, override);
}

}  // namespace strata::engine
