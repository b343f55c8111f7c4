#include "engine/setup/tuning.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/json_fields.h"
#include "core/text.h"
#include "models/build_model.h"

namespace strata::engine {
namespace {

constexpr std::string_view kExpertsGateUp = ".experts.gate_up_proj";

// All of a layer's experts count as one.
std::set<std::string> adapted_modules(const Model& tuned) {
  std::set<std::string> modules;
  for (const models::Parameter& parameter : tuned.parameters()) {
    const std::string name = models::without_expert_number(parameter.name);
    if (name.ends_with(models::kLoraA)) modules.insert(name.substr(0, name.size() - models::kLoraA.size()));
  }
  return modules;
}

std::set<std::string> adapted_modules(const Model& model, const models::Tuning& tuning) {
  return adapted_modules(tune_model(model, tuning));
}

bool is_of_experts(const std::string& module) {
  return module.find(".experts.") != std::string::npos;
}

// The names that stand for the halves of the experts' gate_up_proj. None for another module.
std::vector<std::string> halves_of(const std::string& module) {
  if (!module.ends_with(kExpertsGateUp)) return {};
  const std::string owner = module.substr(0, module.rfind('.'));
  return {owner + ".gate_proj", owner + ".up_proj"};
}

// The job that trained an adapter may name it too, so keys that agree with it are accepted.
models::Lora choose_lora(const Job& job, const Job::Lora& asked, const models::Lora* stored,
                         const Model& model) {
  if (stored == nullptr) {
    const Job::Lora lora = job::with_defaults(asked);
    return {.rank = lora.rank.value(),
            .alpha = lora.alpha.value(),
            .targets = lora.targets,
            .experts = lora.experts};
  }
  const models::Lora named = {.rank = 1, .alpha = 1, .targets = asked.targets, .experts = asked.experts};
  const bool says_modules = !asked.targets.empty() || !job.model.freeze.empty();
  const bool same_modules = !says_modules
                                ? asked.experts || std::ranges::none_of(stored->targets, is_of_experts)
                                : adapted_modules(model, {job.model.freeze, named}) ==
                                      std::set(stored->targets.begin(), stored->targets.end());
  if (asked.rank.value_or(stored->rank) != stored->rank ||
      asked.alpha.value_or(stored->alpha) != stored->alpha || !same_modules) {
    throw InputError(
        "{} starts from an adapter, which has its own targets, a rank of {} and an alpha of {}. Remove rank, "
        "alpha, targets, experts and model.freeze.",
        job.locate("model.lora"), stored->rank, stored->alpha);
  }
  if (stored->rank > Job::Lora::kMostRank)
    throw InputError("{} starts from an adapter of rank {}, and the limit is {}.", job.locate("model.lora"),
                     stored->rank, Job::Lora::kMostRank);
  return *stored;
}

// `verb` tells what to do with the embedding.
void check_patterns(const Job& job, std::string_view key, const std::vector<std::string>& patterns,
                    std::string_view verb, const Model& model) {
  const std::vector<models::Parameter> parameters = model.parameters();
  for (const std::string& pattern : patterns) {
    const auto matches = [&](const std::string& name) {
      return models::any_pattern_matches({pattern}, name, model.naming.spellings);
    };
    if (std::ranges::any_of(parameters, matches, &models::Parameter::name)) continue;
    const models::Spelling spelling = model.naming.in_memory();
    const bool is_tied = !model.naming.tied_copy.empty() && matches(model.naming.tied_copy);
    throw InputError(
        "{} has {}, which matches no tensor{}. {}", job.locate(key), quote(pattern),
        model.naming.is_wrapped() ? " of the text model, and nothing else is ever trained" : "",
        is_tied ? fmt::format("This model's head is its embedding: {} {}.", verb,
                              spelling.spell(model.naming.tied_source))
                : fmt::format("Names look like {} and {}, and * stands for any text.",
                              spelling.spell(parameters.front().name),
                              spelling.spell(parameters[std::min<size_t>(2, parameters.size() - 1)].name)));
  }
}

void check_targets(const Job& job, const models::Lora& lora, const Model& model) {
  std::set<std::string> modules, last_names;
  for (const std::string& module :
       adapted_modules(model, {.lora = models::Lora{.rank = 1, .alpha = 1, .experts = lora.experts}})) {
    modules.insert(module);
    std::ranges::copy(halves_of(module), std::inserter(modules, modules.end()));
    last_names.insert(module.substr(module.rfind('.') + 1));
  }
  for (const std::string& target : lora.targets) {
    const models::Tuning alone = {.lora = models::Lora{1, 1, {target}}, .spellings = model.naming.spellings};
    if (std::ranges::any_of(modules, [&](const std::string& module) { return alone.adapts(module); }))
      continue;
    throw InputError("{} has the target {}, which is no linear layer of {} model's blocks{}. Use {}.{}",
                     job.locate("model.lora"), quote(target), model.naming.is_wrapped() ? "the text" : "this",
                     lora.experts ? "" : " apart from its experts, which experts: false leaves out",
                     list_of(last_names),
                     target.find(',') == std::string::npos ? "" : " Several go in brackets: [a, b].");
  }
}

// The experts' two halves have one adapter, which a target for only one of them would not get.
void check_halves(const Job& job, const Model& tuned) {
  for (const BlockSpec& block : tuned.architecture->blocks) {
    const std::string module = block.experts ? block.experts->name + ".gate_up_proj" : "";
    if (!block.experts || tuned.tuning.adapts(module) || tuned.tuning.excludes(module)) continue;
    for (const std::string& half : halves_of(module)) {
      if (!tuned.tuning.adapts(half)) continue;
      throw InputError(
          "{} has a target for {}, but the experts' gate_proj and up_proj are one matrix with one adapter. "
          "Name "
          "both, or set model.lora.experts to false.",
          job.locate("model.lora"), half);
    }
  }
}

// An adapter of a tied model may hold the same rows twice, once as the head's.
void check_token_rows(const Job& job, models::Lora& lora, const Model& model) {
  const std::string& embedding = model.architecture->token_embedding;
  auto& tokens = lora.tokens;
  if (model.architecture->tied && tokens.contains(embedding) && tokens.contains("lm_head") &&
      tokens.at(embedding) == tokens.at("lm_head"))
    tokens.erase("lm_head");
  for (const auto& [module, ids] : tokens) {
    if (module != embedding && (module != "lm_head" || model.architecture->tied)) {
      throw InputError(
          "{} starts from an adapter with trainable tokens in {}, which has no rows of its own in "
          "this model. Use the adapter's base.",
          job.locate("model.lora"), quote(module));
    }
    if (ids.back() >= model.vocabulary_size) {
      throw InputError(
          "{} starts from an adapter that trains token {}, but the model has only {}. Use the "
          "adapter's base.",
          job.locate("model.lora"), ids.back(), model.vocabulary_size);
    }
  }
}

// Mistral 3's config counts as tied in `transformers` though its files have a head of their own. PEFT then
// gives the head the embedding's rows, unless it has a list of tokens that differs. So the head trains one
// more.
void keep_head_apart(const Model& model, models::Lora& lora) {
  const auto embedding = lora.tokens.find(model.architecture->token_embedding),
             head = lora.tokens.find("lm_head");
  if (text_at(model.config, "model_type") != "mistral3" || model.architecture->tied ||
      embedding == lora.tokens.end())
    return;
  if (head == lora.tokens.end()) {
    throw InputError(
        "model.freeze names lm_head, but PEFT would give this model's head the embedding's trained tokens. "
        "Leave lm_head out of model.freeze, or set model.lora.train_tokens to [].");
  }
  if (embedding->second != head->second) return;
  std::vector<int32_t>& ids = head->second;
  int32_t spare = 0;
  while (spare < std::ssize(ids) && ids[spare] == spare) ++spare;
  if (spare < model.vocabulary_size) ids.insert(ids.begin() + spare, spare);
}

// One kernel takes the gradients of a matrix and of its bias.
void check_biases(const Job& job, const Model& model) {
  for (const models::ParameterGroup& group : model.groups) {
    if (group.frozen() || group.spec().stays_whole()) continue;
    for (const models::ParameterGroup::Member& member : group.members()) {
      const std::string& name = member.piece.parameter.name;
      const std::string module = name.substr(0, name.rfind('.'));
      if (!name.ends_with(".bias") || !model.tuning.freezes(module + ".weight")) continue;
      throw InputError(
          "{0} freezes {1}.weight but not its bias, and Strata does not train a bias alone. Freeze {1}.",
          job.locate("model.freeze"), module);
    }
  }
}

}  // namespace

void check_no_decay(const Job& job, const Model& model) {
  if (!job.optimizer.no_decay.empty())
    check_patterns(job, "optimizer.no_decay", job.optimizer.no_decay, "name", model);
}

Model apply_tuning(const Job& job, const models::Lora* stored, Model model) {
  if (job.model.freeze.empty() && !job.model.lora) return model;
  models::Tuning tuning = {.freeze = job.model.freeze};
  check_patterns(job, "model.freeze", job.model.freeze, "freeze", model);
  if (job.model.lora) {
    tuning.lora = choose_lora(job, *job.model.lora, stored, model);
    check_targets(job, *tuning.lora, model);
    check_token_rows(job, *tuning.lora, model);
  }
  Model tuned = tune_model(model, tuning);
  check_halves(job, tuned);
  check_biases(job, tuned);
  if (tuned.trained_parameters().empty())
    throw InputError("{} leaves nothing to train. Remove a pattern.", job.locate("model.freeze"));
  return tuned;
}

Model apply_quantization(const Job& job, std::optional<models::QuantizedModules> stored, bool adapter_had_nf4,
                         bool trains, Model model) {
  const bool nf4 = job.model.quantize ? job.model.quantize == job::Quantize::nf4 : adapter_had_nf4;
  if (job.model.quantize == job::Quantize::none || (!stored && !nf4)) return model;
  if (!trains && model.tuning.trains_all()) model.tuning.freeze = {"*"};
  model.tuning.stored = std::move(stored);
  model.tuning.nf4 = nf4;
  model = tune_model(model, model.tuning);
  if (!nf4 || model.largest_quantized() > 0) return model;
  throw InputError(
      "{} is nf4, which is for the blocks' frozen matrices, and this job freezes none. Add model.lora: true, "
      "or use auto.",
      job.locate("model.quantize"));
}

std::vector<std::string> token_tables(const Model& model) {
  std::vector<std::string> tables = {model.architecture->token_embedding};
  if (!model.architecture->tied) tables.emplace_back("lm_head");
  std::erase_if(tables, [&](const std::string& table) { return model.tuning.excludes(table); });
  return tables;
}

Model with_trained_tokens(const Model& model, const std::vector<int32_t>& ids) {
  models::Tuning tuning = model.tuning;
  for (const std::string& table : token_tables(model)) {
    std::vector<int32_t>& rows = tuning.lora.value().tokens[table];
    std::set<int32_t> all(rows.begin(), rows.end());
    all.insert(ids.begin(), ids.end());
    rows.assign(all.begin(), all.end());
  }
  keep_head_apart(model, *tuning.lora);
  return tune_model(model, tuning);
}

std::string describe_quantization(const Model& model) {
  std::set<std::string_view> formats;
  int64_t weights = 0, bytes = 0;
  for (const models::ParameterGroup& group : model.groups) {
    if (!group.spec().is_quantized()) continue;
    bytes += group.elements() * size_of(DType::i32);
    for (const models::ParameterGroup::Member& member : group.members()) {
      formats.insert(name_of(member.piece.parameter.quantization.value()));
      weights += member.view.rows * member.view.columns;
    }
  }
  if (weights == 0) return "";
  return fmt::format("{} are in {}, at {:.2f} bits each", format_count(weights), fmt::join(formats, " and "),
                     8 * static_cast<double>(bytes) / static_cast<double>(weights));
}

std::string describe_tuning(const Model& model) {
  const std::vector<models::Parameter> trained = model.trained_parameters();
  const std::string count = format_count(models::count_elements(trained));
  if (!model.tuning.lora)
    return model.tuning.freeze.empty() || trained.empty() ? "" : fmt::format("{} are trained", count);
  const std::set<std::string> modules = adapted_modules(model);
  const int64_t stacked = std::ranges::count_if(modules, is_of_experts);
  return fmt::format("LoRA of rank {} on {}{} trains {}", model.tuning.lora->rank,
                     count_of(std::ssize(modules), "module"),
                     stacked == 0 ? "" : fmt::format(", {} of them stacks of experts,", stacked), count);
}

}  // namespace strata::engine
