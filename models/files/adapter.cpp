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

namespace strata::models {
namespace {

namespace fs = std::filesystem;

constexpr char kAdapterWeightsName[] = "adapter_model.safetensors";
constexpr std::string_view kPrefix = "base_model.model.";
constexpr std::string_view kWeight = ".weight";
constexpr char kTokensKey[] = "trainable_token_indices";
constexpr int64_t kBaseFormat = 1;

// Whether the key changes what an adapter computes, unless it is false, null or empty. PEFT keeps gaining
// variants, and turns each on with a key `use_NAME` or `NAME_config`.
bool is_variant(std::string_view key) {
  constexpr std::string_view kOthers[] = {
      "lora_bias",         "rank_pattern",      "alpha_pattern",          "modules_to_save",
      "layer_replication", "target_parameters", "alora_invocation_tokens"};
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
    if (is_variant(key) && !is_off(value)) refuse(key);
  }
}

double positive_number(const Json& config, std::string_view key, const std::string& source) {
  const double number = number_at(config, key, 0);
  if (number <= 0 || number > 1e9)
    throw InputError("{}: {} must be a number above 0, and at most 1e9.", source, key);
  return number;
}

// As short as PEFT allows: a module's last name stands for all that end in it.
Json::Array list_targets(const std::vector<Parameter>& parameters) {
  std::set<std::string> adapted, partly_adapted, targets;
  const auto last_name = [](const std::string& module) { return module.substr(module.rfind('.') + 1); };
  for (const Parameter& parameter : parameters) {
    if (parameter.name.ends_with(kLoraA)) adapted.insert(without_end(parameter.name, kLoraA));
  }
  for (const Parameter& parameter : parameters) {
    if (!parameter.name.ends_with(kWeight)) continue;
    const std::string module = without_end(parameter.name, kWeight);
    if (!adapted.contains(module)) partly_adapted.insert(last_name(module));
  }
  for (const std::string& module : adapted)
    targets.insert(partly_adapted.contains(last_name(module)) ? module : last_name(module));
  return {targets.begin(), targets.end()};
}

// A wrapper's towers have modules with the same last names, so there the targets are a regular expression.
Json spell_targets(const Json::Array& targets, const Spelling& spelling) {
  const Spelling plain;
  if (spelling == plain) return targets;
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

std::string read_base_digest(const fs::path& file) {
  if (!path_exists(file)) return "";
  const Json record = Json::read(file);
  const std::string* digest = member_at(record, "weights_digest").string();
  if (number_at(record, "format", 0) != kBaseFormat || digest == nullptr)
    throw InputError("{}: this version of Strata did not write it.", file.string());
  return *digest;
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
  adapter.base = text_at(config, "base_model_name_or_path");
  adapter.base_digest = read_base_digest(folder / kAdapterBaseName);

  const auto& [file, tensors] = adapter.files.emplace_back(open_weight_file(folder / kAdapterWeightsName));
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
    if (tensor.shape.size() != 2 || tensor.shape[is_a ? 0 : 1] != adapter.lora.rank) {
      throw InputError("{}: tensor {} has shape {}, but {} gives a rank of {}.", file.path().string(),
                       quote(tensor.name), format_shape(tensor.shape), kAdapterConfigName, adapter.lora.rank);
    }
    if (is_a) adapter.lora.targets.push_back(without_end(tensor.name.substr(kPrefix.size()), kLoraA));
  }
  if (adapter.lora.targets.empty())
    throw InputError("{}: there is no lora_A tensor in it.", file.path().string());
  if (adapter.lora.tokens.empty() && !is_off(member_at(config, kTokensKey)))
    throw InputError("{}: {} is set, but {} has no such rows.", source, kTokensKey, kAdapterWeightsName);
  return adapter;
}

void write_adapter(const fs::path& folder, const Lora& lora, const std::string& base,
                   const std::string& base_digest, const std::vector<Parameter>& parameters,
                   const ReadParameter& read, const FileNaming& naming) {
  const Spelling spelling = naming.in_memory();
  std::vector<Parameter> adapters = parameters;
  std::erase_if(adapters, [](const Parameter& parameter) { return !parameter.is_adapter; });
  write_tensors(folder / kAdapterWeightsName, adapters, DType::f32, read, kPrefix, spelling);
  const bool is_whole = lora.alpha == std::floor(lora.alpha) && lora.alpha < 1e15;
  Json config =
      Json::Object{{"peft_type", "LORA"},
                   {"task_type", "CAUSAL_LM"},
                   {"base_model_name_or_path", base.empty() ? Json() : Json(base)},
                   {"r", lora.rank},
                   {"lora_alpha", is_whole ? Json(static_cast<int64_t>(lora.alpha)) : Json(lora.alpha)},
                   {"lora_dropout", 0.0},
                   {"bias", "none"},
                   {"fan_in_fan_out", std::ranges::any_of(parameters, &Parameter::stored_transposed)},
                   {"inference_mode", true},
                   {"target_modules", spell_targets(list_targets(parameters), spelling)}};
  if (naming.is_wrapped()) {
    // PEFT's auto classes load the class named here only without a task. For the task they would load the
    // text model alone, whose modules have other names, or know no class at all.
    config.set("task_type", Json());
    config.set("auto_mapping",
               Json::Object{{"base_model_class", naming.wrapper_class}, {"parent_library", "transformers"}});
  }
  if (!lora.tokens.empty()) config.set(kTokensKey, list_tokens(lora, spelling));
  write_file_atomically(folder / kAdapterConfigName, config.dump(2) + "\n");
  if (base_digest.empty()) return;
  const Json record = Json::Object{{"format", kBaseFormat}, {"weights_digest", base_digest}};
  write_file_atomically(folder / kAdapterBaseName, record.dump(2) + "\n");
}

ReadParameter merge_adapters(const std::vector<Parameter>& parameters, const Lora& lora, ReadParameter read) {
  return Merger(parameters, lora, std::move(read));
}

}  // namespace strata::models
