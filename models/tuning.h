#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "models/parameter.h"
#include "models/quantization.h"

namespace strata::models {

// Low-rank adapters: each chosen matrix W stays frozen, and acts as W + alpha / rank * B A.
struct Lora {
  int64_t rank = 0;
  double alpha = 0;
  std::vector<std::string> targets;  // modules' names or last parts, as in PEFT; empty: all of the blocks'

  // Rows that are trained in place of a frozen table's own: the rising ids of their tokens, by the name of
  // the embedding or the head. A tied head has the embedding's.
  std::map<std::string, std::vector<int32_t>> tokens;

  bool experts = true;  // whether the targets take in a mixture's experts, apart from shared ones

  // The experts' gate_up_proj has twice the rank and alpha, as PEFT makes it of the targets gate_proj and
  // up_proj.
  bool doubles_gate_up = false;

  float scale() const { return static_cast<float>(alpha / static_cast<double>(rank)); }
};

// What training may change. The default is every weight.
struct Tuning {
  std::vector<std::string> freeze;  // patterns; with `lora`, the matrices that get no adapter
  std::optional<Lora> lora;
  std::vector<Spelling> spellings;  // in which patterns and targets match too; a model sets its own

  // Of the blocks' frozen matrices, those that are quantized in their files stay so. With `nf4`, all that
  // have more than 4 bits there are quantized as they are read.
  std::optional<QuantizedModules> stored;
  bool nf4 = false;

  // These treat all of a layer's experts alike, and match their names without the number.
  bool trains_all() const { return freeze.empty() && !lora; }
  bool freezes(const std::string& tensor) const;
  bool adapts(const std::string& module) const;
  bool excludes(const std::string& module) const;  // whether a pattern matches its matrix
  std::optional<Quantization> quantization_of(const std::string& module) const;
};

// A shell pattern that matches the tensor's name, or that of a module around it.
bool pattern_matches(const std::string& pattern, const std::string& tensor);

// Whether one of the patterns does, in any spelling and without the number of an expert.
bool any_pattern_matches(const std::vector<std::string>& patterns, const std::string& tensor,
                         const std::vector<Spelling>& spellings);

bool target_matches(const std::string& target, const std::string& module);

}  // namespace strata::models
