#include "models/quantization.h"

#include <fnmatch.h>

#include <algorithm>

// With a sanitizer, GCC 12 sees an uninitialized value in its own <regex>.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <regex>
#pragma GCC diagnostic pop

#include "core/json_fields.h"
#include "models/files/quantized_matrix.h"

namespace strata::models {
namespace {

constexpr char kQuantizationKey[] = "quantization_config";

// An entry of a list of modules that are not quantized.
class SkippedModule {
 public:
  // One expert that is left out stands for its layer's, which are all kept alike.
  explicit SkippedModule(const std::string& text) : text_(without_expert_number(text + ".")) {
    constexpr size_t kLongestPattern = 1024;  // the compiler recurses
    text_.pop_back();
    if (text_.find_first_of("*+?[({|^$\\") == std::string::npos || text_.size() > kLongestPattern) return;
    try {
      pattern_.emplace(text_, std::regex::ECMAScript | std::regex_constants::__polynomial);
    } catch (const std::regex_error&) {
      is_glob_ = true;  // such as *.mlp, which other programs write
    }
  }

  // As in `transformers` 5: the name's end, or a regular expression for its start, up to a dot.
  bool matches(const std::string& name) const {
    if (name.ends_with(text_)) return true;
    if (!pattern_ && !is_glob_)
      return name.starts_with(text_) && (text_.ends_with('.') || name[text_.size()] == '.');
    for (size_t end = 1; end <= name.size(); ++end) {
      if (end < name.size() && name[end] != '.' && name[end - 1] != '.') continue;
      const std::string start = name.substr(0, end);
      if (pattern_ ? std::regex_match(start, *pattern_) : ::fnmatch(text_.c_str(), start.c_str(), 0) == 0)
        return true;
    }
    return false;
  }

  // Version 4 also looked in the middle of a name.
  bool is_inside(const std::string& name) const { return name.find(text_ + ".") != std::string::npos; }

 private:
  std::string text_;
  std::optional<std::regex> pattern_;
  bool is_glob_ = false;
};

std::vector<SkippedModule> read_skipped_modules(const ConfigReader& section, std::string_view key) {
  std::vector<SkippedModule> modules;
  const Json* list = section.find(key);
  if (list == nullptr) return modules;
  const auto is_text = [](const Json& entry) { return entry.string() != nullptr; };
  if (list->array() == nullptr || !std::ranges::all_of(*list->array(), is_text))
    throw section.error(key, "must be a list of the names of modules.");
  for (const Json& entry : *list->array()) modules.emplace_back(*entry.string());
  return modules;
}

bool is_experts_module(std::string_view module) {
  return module.ends_with(".experts.gate_up_proj") || module.ends_with(".experts.down_proj");
}

// All that a list may call a module, in memory or in files.
std::vector<std::string> names_of_module(const std::string& module, const FileNaming& naming) {
  std::vector<std::string> names = {module};
  if (is_experts_module(module)) {
    const std::string experts = module.substr(0, module.rfind('.'));
    const bool is_down = module.ends_with(".down_proj");
    names.push_back(experts);
    if (!is_down) names.insert(names.end(), {experts + ".gate_proj", experts + ".up_proj"});
    if (naming.experts == ExpertsSpec::Files::mixtral) {
      const std::string own = experts.substr(0, experts.rfind(".mlp.")) + ".block_sparse_moe.experts";
      names.insert(names.end(), {own, own + (is_down ? ".w2" : ".w1"), own + (is_down ? ".w2" : ".w3")});
    }
  }
  for (const std::string& plain : std::vector(names)) {
    for (const Spelling& spelling : naming.spellings) names.push_back(spelling.spell(plain));
  }
  return names;
}

Quantization read_bitsandbytes(const ConfigReader& section) {
  if (!section.flag("load_in_4bit", section.flag("_load_in_4bit", false)))
    throw section.error("load_in_4bit",
                        fmt::format("is not true, so the weights are int8. {}", kQuantizationAdvice));
  if (section.find("bnb_4bit_quant_type") == nullptr)
    throw section.error("bnb_4bit_quant_type", fmt::format("defaults to fp4. {}", kQuantizationAdvice));
  if (section.text("bnb_4bit_quant_type") != "nf4")
    throw section.unsupported("bnb_4bit_quant_type", kQuantizationAdvice);
  return section.flag("bnb_4bit_use_double_quant", false) ? Quantization::nf4 : Quantization::nf4_single;
}

void check_fp8(const ConfigReader& section) {
  if (section.text("fmt", "e4m3") != "e4m3") throw section.unsupported("fmt", kQuantizationAdvice);
  if (section.text("expert_dtype", "fp8") != "fp8")
    throw section.unsupported("expert_dtype", kQuantizationAdvice);
  const Json* block = section.find("weight_block_size");
  if (block != nullptr && block->dump() != "[128,128]") {
    throw section.error("weight_block_size",
                        "must be [128, 128], or null for one scale a matrix. Use the model's unquantized "
                        "release.");
  }
}

}  // namespace

std::optional<QuantizedModules> stored_quantization(const ConfigReader& config, const FileNaming& naming) {
  std::optional<ConfigReader> section = config.section(kQuantizationKey);
  if (const Json* text = config.find("text_config");
      !section && text != nullptr && text->object() != nullptr) {
    if (const std::optional<ConfigReader> inner = config.section("text_config"))
      section = inner->section(kQuantizationKey);
  }
  if (!section) return std::nullopt;

  // bitsandbytes' first configs named no method.
  const bool has_bits = section->flag("load_in_4bit", false) || section->flag("load_in_8bit", false);
  const std::string method = has_bits ? "bitsandbytes" : section->text("quant_method");
  const bool is_version_4 = config.text("transformers_version", "").starts_with("4.");
  Quantization format = Quantization::mxfp4;
  std::string_view list = "modules_to_not_convert";
  bool has_experts = naming.experts == ExpertsSpec::Files::interleaved;
  if (method == "bitsandbytes") {
    format = read_bitsandbytes(*section);
    list = "llm_int8_skip_modules";
    // It replaces only linear modules, which experts were until version 5.
    has_experts = is_version_4 && (naming.experts == ExpertsSpec::Files::separate ||
                                   naming.experts == ExpertsSpec::Files::mixtral);
  } else if (method == "fp8") {
    check_fp8(*section);
    format = Quantization::fp8;
    if (section->find(list) == nullptr) list = "ignored_layers";
    has_experts = naming.experts != ExpertsSpec::Files::interleaved;
  } else if (method != "mxfp4") {
    throw section->unsupported("quant_method", kQuantizationAdvice);
  }

  const auto includes = [=, skipped = read_skipped_modules(*section, list)](const std::string& module) {
    if (is_experts_module(module) ? !has_experts : format == Quantization::mxfp4) return false;
    for (const std::string& name : names_of_module(module, naming)) {
      for (const SkippedModule& entry : skipped) {
        if (entry.matches(name) || (is_version_4 && entry.is_inside(name))) return false;
      }
    }
    return true;
  };
  return QuantizedModules{format, includes};
}

Json without_quantization(const Json& config) {
  Json plain = without(config, {kQuantizationKey, "_pre_quantization_dtype"});
  if (const Json& text = member_at(config, "text_config"); text.object() != nullptr)
    plain.set("text_config", without_quantization(text));
  return plain;
}

}  // namespace strata::models
