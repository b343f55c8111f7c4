#include "models/files/adapter.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "core/error.h"
#include "core/file.h"
#include "core/json_fields.h"
#include "core/range.h"
#include "core/text.h"
#include "models/files/expert_layout.h"

namespace strata::models {
namespace {

namespace fs = std::filesystem;

constexpr char kAdapterWeightsName[] = "adapter_model.safetensors";
constexpr std::string_view kPrefix = "base_model.model.";
constexpr std::string_view kWeight = ".weight";
constexpr char kTokensKey[] = "trainable_token_indices";
constexpr char kParametersKey[] = "target_parameters";
constexpr char kGateUpPattern[] = R"(.*\.gate_up_proj)";  // PEFT's own key in rank_pattern and alpha_pattern
constexpr int64_t kBaseFormat = 2;  // 1 has no `nf4`, and is still written where that is false

// Whether the key changes what an adapter computes, unless it is false, null or empty. PEFT keeps gaining
// variants, and turns each on with a key `use_NAME` or `NAME_config`.
bool is_variant(std::string_view key) {
  constexpr std::string_view kOthers[] = {"lora_bias",       "rank_pattern",      "alpha_pattern",
                                          "modules_to_save", "layer_replication", "alora_invocation_tokens"};
  constexpr std::string_view kHarmless[] = {"use_rslora", "eva_config", "megatron_config", "runtime_config"};
  if (std::ranges::count(kHarmless, key) > 0) return false;
  return key.starts_with("use_") || key.ends_with("_config") || std::ranges::count(kOthers, key) > 0;
}

std::string without_end(const std::string& name, std::string_view end) {
  return name.substr(0, name.size() - end.size());
}

bool is_off(const Json& value) {
  const std::string text = value.dump();
  return text == "null" || text == "false" || text == "{}" || text == "[]";
}

bool doubles_gate_up(const Json& config) {
  const auto doubles = [&](std::string_view patterns, std::string_view key) {
    const Json& own = member_at(config, patterns);
    return own.object() != nullptr && own.object()->size() == 1 &&
           number_at(own, kGateUpPattern, -1) == 2 * number_at(config, key, 0);
  };
  return doubles("rank_pattern", "r") && doubles("alpha_pattern", "lora_alpha") &&
         is_off(member_at(config, "use_rslora"));
}

void check_plain_lora(const Json& config, const std::string& source) {
  const auto refuse = [&](std::string_view key) {
    const Json* value = config.find(key);
    throw InputError("{}: {} is {}, and Strata reads only plain LoRA adapters.", source, key,
                     value == nullptr ? "missing" : quote(value->dump()));
  };
  if (text_at(config, "peft_type") != "LORA") refuse("peft_type");
  if (text_at(config, "bias", "none") != "none") refuse("bias");
  // The others, such as PiSSA, change the base model as they start.
  const std::string_view start = text_at(config, "init_lora_weights", "gaussian");
  if (start != "gaussian" && start != "eva" && start != "orthogonal") refuse("init_lora_weights");
  for (const auto& [key, value] : *config.object()) {
    if ((key == "rank_pattern" || key == "alpha_pattern") && doubles_gate_up(config)) continue;
    if (is_variant(key) && !is_off(value)) refuse(key);
  }
}

double positive_number(const Json& config, std::string_view key, const std::string& source) {
  const double number = number_at(config, key, 0);
  if (number <= 0 || number > 1e9)
    throw InputError("{}: {} must be a number above 0, and at most 1e9.", source, key);
  return number;
}

// PEFT's names do not say which of the experts' two matrices an adapter is for. With both, gate_up_proj is
// the inner one. Nothing for a module that holds no experts.
std::optional<std::string> experts_module(const std::string& module, const std::set<std::string>& tensors,
                                          const Json& config, const std::string& source) {
  const bool is_inner = module.ends_with(kInnerAdapter);
  const std::string experts = is_inner ? without_end(module, kInnerAdapter) : module;
  if (!experts.ends_with(".experts")) return {};
  std::string gate_up = experts + std::string(kGateUp), down = experts + std::string(kDown);
  if (is_inner) return gate_up;
  if (tensors.contains(fmt::format("{}{}{}{}", kPrefix, experts, kInnerAdapter, kLoraA))) return down;
  const Json& targets = member_at(config, kParametersKey);
  const auto is_target = [&](const std::string& name) {
    return targets.array() != nullptr && std::ranges::any_of(*targets.array(), [&](const Json& target) {
             return target.string() != nullptr &&
                    (name == *target.string() || name.ends_with("." + *target.string()));
           });
  };
  if (is_target(gate_up) == is_target(down)) {
    throw InputError("{}: {} must name one of {} and {}, since those experts have one adapter.", source,
                     kParametersKey, quote(gate_up), quote(down));
  }
  return is_target(down) ? down : gate_up;
}

struct Targets {
  Json::Array modules, parameters;  // the second are the experts' matrices
};

// As short as PEFT allows: the end of a module's name stands for all that end in it. In a model with experts,
// PEFT would take a bare gate_proj, up_proj or down_proj for theirs too, so those keep their owner's name.
Targets list_targets(const std::vector<Parameter>& parameters, const Spelling& spelling) {
  std::set<std::string> all, adapted, partly_adapted, modules, stacked;
  for (const Parameter& parameter : parameters) {
    const std::string name = without_expert_number(parameter.name);
    if (name.ends_with(kLoraA)) adapted.insert(without_end(name, kLoraA));
    if (name.ends_with(kWeight)) all.insert(without_end(name, kWeight));
  }
  const auto is_stacked = [](const std::string& module) {
    return module.ends_with(".experts.gate_up_proj") || module.ends_with(".experts.down_proj");
  };
  const bool has_experts = std::ranges::any_of(all, is_stacked);
  const auto end_of = [&](const std::string& module) {
    const size_t dot = module.rfind('.');
    const std::string last = module.substr(dot + 1);
    const bool is_of_mlp = last == "gate_proj" || last == "up_proj" || last == "down_proj";
    return is_stacked(module) || (has_experts && is_of_mlp) ? module.substr(module.rfind('.', dot - 1) + 1)
                                                            : last;
  };
  for (const std::string& module : all) {
    if (!adapted.contains(module)) partly_adapted.insert(end_of(module));
  }
  for (const std::string& module : adapted) {
    const std::string target = partly_adapted.contains(end_of(module)) ? module : end_of(module);
    is_stacked(module) ? stacked.insert(spelling.spell(target)) : modules.insert(target);
  }
  return {{modules.begin(), modules.end()}, {stacked.begin(), stacked.end()}};
}

// A wrapper's towers have modules with the same last names, so there the targets are a regular expression.
Json spell_targets(const Json::Array& targets, const Spelling& spelling) {
  const Spelling plain;
  if (spelling == plain || targets.empty()) return targets;
  const auto escaped = [](std::string_view name) {
    std::string text;
    for (const char letter : name) text += letter == '.' ? "\\." : std::string(1, letter);
    return text;
  };
  std::vector<std::string> ends;
  for (const Json& target : targets) {
    const std::string_view name = *target.string();
    ends.push_back(escaped(name.starts_with(plain.body) ? name.substr(plain.body.size()) : name));
  }
  return fmt::format(R"({}(.*\.)?({}))", escaped(spelling.body), fmt::join(ends, "|"));
}

// The config has one list, which is the embedding's, or a list for each end of a module's name.
std::vector<int32_t> tokens_of(const std::string& module, const Json& config, const std::string& source) {
  const Json* list = config.find(kTokensKey);
  if (list != nullptr && list->object() != nullptr) {
    const Json::Object& lists = *list->object();
    const auto own =
        std::ranges::find_if(lists, [&](const auto& each) { return module.ends_with(each.first); });
    if (own != lists.end()) list = &own->second;
  }
  std::vector<int32_t> ids;
  for (const Json& id : list != nullptr && list->array() != nullptr ? *list->array() : Json::Array()) {
    const bool is_id = id.integer() != nullptr && *id.integer() >= 0 && *id.integer() <= INT32_MAX;
    ids.push_back(is_id ? static_cast<int32_t>(*id.integer()) : -1);
  }
  const std::set<int32_t> distinct(ids.begin(), ids.end());
  if (ids.empty() || distinct.size() != ids.size() || distinct.contains(-1))
    throw InputError("{}: {} must list the token ids of {}, each once.", source, kTokensKey, quote(module));
  return ids;
}

Json list_tokens(const Lora& lora, const Spelling& spelling) {
  Json::Object lists;
  for (const auto& [module, ids] : lora.tokens)
    lists.emplace_back(spelling.spell(module), Json::Array(ids.begin(), ids.end()));
  if (lists.size() == 1 && lists.front().first != "lm_head") return lists.front().second;
  return lists;
}

AdapterBase read_base(std::string_view name, const fs::path& file) {
  if (!path_exists(file)) return {std::string(name)};
  const Json record = Json::read(file);
  const std::string* digest = member_at(record, "weights_digest").string();
  const bool* nf4 = member_at(record, "nf4").boolean();
  if (number_at(record, "format", 0) != (nf4 == nullptr ? 1 : kBaseFormat) || digest == nullptr)
    throw InputError("{}: this version of Strata did not write it.", file.string());
  return {std::string(name), *digest, nf4 != nullptr && *nf4};
}

class Merger {
 public:
  Merger(const std::vector<Parameter>& parameters, const Lora& lora, ReadParameter read)
      : scale_(lora.scale()), tokens_(lora.tokens), read_(std::move(read)) {
    for (const Parameter& parameter : parameters) {
      if (parameter.is_adapter) adapters_.emplace(parameter.name, parameter);
    }
  }

  void operator()(const Parameter& parameter, int64_t first, std::span<float> values) {
    read_(parameter, first, values);
    if (!parameter.name.ends_with(kWeight)) return;
    const std::string module = without_end(parameter.name, kWeight);
    if (tokens_.contains(module)) replace_rows(module, first, values);
    if (!load(module)) return;
    const int64_t length = parameter.row_length(), rank = std::ssize(a_) / length;
    const Range wanted = {first, std::ssize(values)};
    std::vector<float> change(length);
    for (int64_t row = first / length; row * length < wanted.end(); ++row) {
      const Range run = overlap(wanted, {row * length, length});
      std::fill(change.begin(), change.end(), 0.0F);
      for (int64_t k = 0; k < rank; ++k) {
        const float factor = b_[row * rank + k];
        const float* a = &a_[k * length + run.first % length];
#pragma omp simd
        for (int64_t i = 0; i < run.count; ++i) change[i] += factor * a[i];
      }
      for (int64_t i = 0; i < run.count; ++i) values[run.first - first + i] += scale_ * change[i];
    }
  }

 private:
  void replace_rows(const std::string& module, int64_t first, std::span<float> values) {
    const Parameter& rows = adapters_.at(module + std::string(kTokenRows));
    const int64_t width = rows.row_length();
    for (int64_t row = 0; const int32_t id : tokens_.at(module)) {
      const Range run = overlap({first, std::ssize(values)}, {id * width, width});
      if (!run.empty())
        read_(rows, row * width + run.first % width, values.subspan(run.first - first, run.count));
      ++row;
    }
  }

  // Returns false if the module has no adapter.
  bool load(const std::string& module) {
    if (module == loaded_) return true;
    if (!adapters_.contains(module + std::string(kLoraA))) return false;
    for (const auto& [suffix, values] : {std::pair(kLoraA, &a_), std::pair(kLoraB, &b_)}) {
      const Parameter& parameter = adapters_.at(module + std::string(suffix));
      values->resize(parameter.elements());
      read_(parameter, 0, *values);
    }
    loaded_ = module;
    return true;
  }

  float scale_;
  std::map<std::string, std::vector<int32_t>> tokens_;
  ReadParameter read_;
  std::map<std::string, Parameter> adapters_;
  std::string loaded_;  // the module whose matrices follow
  std::vector<float> a_, b_;
};

}  // namespace

StoredAdapter open_adapter(const fs::path& folder) {
  const std::string source = folder / kAdapterConfigName;
  const Json config = Json::read(source);
  check_plain_lora(config, source);
  StoredAdapter adapter;
  adapter.lora.rank = static_cast<int64_t>(std::ceil(positive_number(config, "r", source)));
  adapter.lora.alpha = positive_number(config, "lora_alpha", source);
  if (!is_off(member_at(config, "use_rslora"))) adapter.lora.alpha *= std::sqrt(adapter.lora.rank);
  adapter.lora.doubles_gate_up = doubles_gate_up(config);
  adapter.base = read_base(text_at(config, "base_model_name_or_path"), folder / kAdapterBaseName);

  const auto& [file, tensors] = adapter.files.emplace_back(open_weight_file(folder / kAdapterWeightsName));
  std::set<std::string> names;
  for (const StoredTensor& tensor : tensors) names.insert(tensor.name);
  for (const StoredTensor& tensor : tensors) {
    if (tensor.name.starts_with(kPrefix) && tensor.name.substr(kPrefix.size()).ends_with(kTokenRows)) {
      const std::string module = without_end(tensor.name.substr(kPrefix.size()), kTokenRows);
      adapter.token_order[module] = tokens_of(module, config, source);
      std::ranges::sort(adapter.lora.tokens[module] = adapter.token_order[module]);
      continue;
    }
    const bool is_a = tensor.name.ends_with(kLoraA);
    if (!tensor.name.starts_with(kPrefix) || (!is_a && !tensor.name.ends_with(kLoraB))) {
      throw InputError(
          "{}: tensor {} is not the lora_A or lora_B of a linear layer, nor trainable tokens, and Strata "
          "reads no others.",
          file.path().string(), quote(tensor.name));
    }
    const std::string module = without_end(tensor.name.substr(kPrefix.size()), is_a ? kLoraA : kLoraB);
    if (without_expert_number(module) != module) {
      throw InputError(
          "{}: tensor {} adapts one expert, as under `transformers` 4. Load the adapter with PEFT and "
          "`transformers` 5, and save it again.",
          file.path().string(), quote(tensor.name));
    }
    // The experts' shapes are checked once the model says how many there are.
    if (const std::optional<std::string> stacked = experts_module(module, names, config, source)) {
      if (is_a) adapter.lora.targets.push_back(*stacked);
      continue;
    }
    if (tensor.shape.size() != 2 || tensor.shape[is_a ? 0 : 1] != adapter.lora.rank) {
      throw InputError("{}: tensor {} has shape {}, but {} gives a rank of {}.", file.path().string(),
                       quote(tensor.name), format_shape(tensor.shape), kAdapterConfigName, adapter.lora.rank);
    }
    if (is_a) adapter.lora.targets.push_back(module);
  }
  if (adapter.lora.targets.empty())
    throw InputError("{}: there is no lora_A tensor in it.", file.path().string());
  if (adapter.lora.tokens.empty() && !is_off(member_at(config, kTokensKey)))
    throw InputError("{}: {} is set, but {} has no such rows.", source, kTokensKey, kAdapterWeightsName);
  return adapter;
}

void write_adapter(const fs::path& folder, const Lora& lora, const AdapterBase& base,
                   const std::vector<Parameter>& parameters, const ReadParameter& read,
                   const FileNaming& naming) {
  const Spelling spelling = naming.in_memory();
  std::vector<Parameter> adapters = parameters;
  std::erase_if(adapters, [](const Parameter& parameter) { return !parameter.is_adapter; });
  write_tensors(folder / kAdapterWeightsName, adapters, DType::f32, read, kPrefix,
                {.spelling = spelling, .experts = naming.experts});
  const Targets targets = list_targets(parameters, spelling);
  const auto alpha_of = [](double alpha) {
    return alpha == std::floor(alpha) && alpha < 1e15 ? Json(static_cast<int64_t>(alpha)) : Json(alpha);
  };
  Json config =
      Json::Object{{"peft_type", "LORA"},
                   {"task_type", "CAUSAL_LM"},
                   {"base_model_name_or_path", base.name.empty() ? Json() : Json(base.name)},
                   {"r", lora.rank},
                   {"lora_alpha", alpha_of(lora.alpha)},
                   {"lora_dropout", 0.0},
                   {"bias", "none"},
                   {"fan_in_fan_out", std::ranges::any_of(parameters, &Parameter::stored_transposed)},
                   {"inference_mode", true},
                   {"target_modules", spell_targets(targets.modules, spelling)}};
  if (!targets.parameters.empty()) config.set(kParametersKey, targets.parameters);
  if (lora.doubles_gate_up) {
    config.set("rank_pattern", Json::Object{{kGateUpPattern, 2 * lora.rank}});
    config.set("alpha_pattern", Json::Object{{kGateUpPattern, alpha_of(2 * lora.alpha)}});
  }
  if (naming.is_wrapped()) {
    // PEFT's auto classes load the class named here only without a task. For the task they would load the
    // text model alone, whose modules have other names, or know no class at all.
    config.set("task_type", Json());
    config.set("auto_mapping",
               Json::Object{{"base_model_class", naming.wrapper_class}, {"parent_library", "transformers"}});
  }
  if (!lora.tokens.empty()) config.set(kTokensKey, list_tokens(lora, spelling));
  write_file_atomically(folder / kAdapterConfigName, config.dump(2) + "\n");
  if (base.digest.empty()) return;
  Json record = Json::Object{{"format", base.nf4 ? kBaseFormat : 1}, {"weights_digest", base.digest}};
  if (base.nf4) record.set("nf4", true);
  write_file_atomically(folder / kAdapterBaseName, record.dump(2) + "\n");
}

ReadParameter merge_adapters(const std::vector<Parameter>& parameters, const Lora& lora, ReadParameter read) {
  return Merger(parameters, lora, std::move(read));
}

}  // namespace strata::models
