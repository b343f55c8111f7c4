#include "models/build_model.h"

#include <algorithm>

#include "core/text.h"
#include "models/families/families.h"
#include "models/quantization.h"
#include "models/rope_config.h"
#include "models/units/block.h"
#include "models/units/head.h"
#include "models/wrappers.h"

namespace strata::models {
namespace {

constexpr int64_t kMaxParameters = int64_t{1} << 44;  // keeps every byte count far inside 64 bits

// Without units.
Model read_outline(const ConfigReader& config, std::span<const Family> others) {
  const std::string type = config.text("model_type");
  const auto outside = std::ranges::find(others, type, &Family::model_type);
  const bool is_built_in = outside == others.end();
  const BuiltInFamily* family = is_built_in ? &find_built_in(config, others) : nullptr;
  const auto spec = std::make_shared<const Architecture>(is_built_in ? family->describe(config)
                                                                     : describe_outside(config, *outside));
  Model model = {.family = type, .architecture = spec};
  if (const std::string flaw = find_flaw(*spec); !flaw.empty())
    throw config.error("model_type",
                       fmt::format("is {}, and in that family's model {}.", quote(model.family), flaw));
  if (const auto first = std::ranges::find_if(spec->blocks, takes_config_rope); first != spec->blocks.end())
    model.config_rope =
        read_rope(config, {first->attention.head_size, spec->max_positions, spec->rope_theta});
  const std::vector<std::string> asked = config.asked();
  model.config_use = {
      is_built_in,         model.config_rope.has_value(), config.has_default("pad_token_id"),
      spec->max_positions, {asked.begin(), asked.end()},  config.default_of("rope_parameters")};
  return model;
}

}  // namespace

Model assemble(const Model& origin, const TensorShare& share, const ExpertShare& experts,
               const Tuning& tuning) {
  const Architecture& spec = *origin.architecture;
  Model model = {.family = origin.family,
                 .architecture = origin.architecture,
                 .config_rope = origin.config_rope,
                 .config = origin.config,
                 .config_use = origin.config_use,
                 .naming = origin.naming,
                 .share = share,
                 .expert_share = experts,
                 .tuning = tuning,
                 .width = spec.width,
                 .layers = std::ssize(spec.blocks),
                 .vocabulary_size = spec.vocabulary_size,
                 .max_positions = spec.max_positions,
                 .resumed_length = origin.resumed_length};
  model.tuning.spellings = model.naming.spellings;
  const auto table = [&](const std::string& module, int64_t entries) {
    return Table::declare(module, entries, static_cast<float>(spec.deviation), model);
  };

  EmbeddingSpec embedding = {.tokens = table(spec.token_embedding, spec.vocabulary_size),
                             .padding_id = static_cast<int32_t>(spec.padding_id.value_or(-1)),
                             .scale = static_cast<float>(spec.embedding_scale)};
  if (!spec.position_embedding.empty())
    embedding.positions = table(spec.position_embedding, spec.max_positions);
  model.units.push_back(std::make_unique<Embedding>(embedding, model));

  const std::vector<SkipRoute> routes = skip_routes(spec);
  for (int64_t block = 0; block < model.layers; ++block)
    model.units.push_back(std::make_unique<Block>(block, routes, model));

  if (spec.tied) {
    model.naming.tied_copy = "lm_head.weight";
    model.naming.tied_source = spec.token_embedding + ".weight";
  }
  const Table logits = spec.tied ? embedding.tokens : table("lm_head", spec.vocabulary_size);
  model.units.push_back(std::make_unique<Head>(spec.last_norm, logits, model));
  return model;
}

Model build_model(const Json& given, const std::string& source, ConfigOrigin origin, Reporter& reporter,
                  std::span<const Family> families) {
  stored_quantization(ConfigReader(given, source), {});  // refuses the methods that Strata does not read
  const Json config = without_quantization(given);
  const ConfigReader whole(config, source);
  const std::optional<Json> text = text_config_of(whole, families);
  const ConfigReader reader = text ? ConfigReader(*text, source + ": text_config") : whole;
  Model outline = read_outline(reader, families);
  outline.naming = file_naming(whole, *outline.architecture);
  Model model = assemble(outline, {}, {}, {});
  if (model.parameter_count() > kMaxParameters) {
    throw InputError("{}: the model has {} parameters, and the limit is {}.", source,
                     format_count(model.parameter_count()), format_count(kMaxParameters));
  }
  check_config(reader, origin, model, reporter);

  model.config = reader.as_read();
  if (text) {
    // Most of a wrapper's keys are those of its towers, so none is taken for a misspelling.
    check_config(whole, origin == ConfigOrigin::job ? ConfigOrigin::file : origin, model, reporter);
    model.config = with_text_config(config, model.config);
  } else if (const std::string& name = model.architecture->class_name; !name.empty()) {
    model.config.set("architectures", Json::Array{name});
  }
  return model;
}

Model split_model(const Model& whole, const TensorShare& share, const ExpertShare& experts) {
  return assemble(whole, share, experts, whole.tuning);
}

Model tune_model(const Model& whole, const Tuning& tuning) {
  return assemble(whole, whole.share, whole.expert_share, tuning);
}

}  // namespace strata::models
