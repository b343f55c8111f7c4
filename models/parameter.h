#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/quantized.h"
#include "strata/family.h"

namespace strata::models {

// Random weights are mean + deviation * a standard normal.
struct Initializer {
  float mean = 0;
  float deviation = 0;
};

// What follows a module's name in those of its adapter's matrices.
constexpr std::string_view kLoraA = ".lora_A.weight";
constexpr std::string_view kLoraB = ".lora_B.weight";

// The same for the rows of Lora::tokens. Despite PEFT's name, it holds the rows themselves.
constexpr std::string_view kTokenRows = ".token_adapter.trainable_tokens_delta";

// An expert's tensors are MODULE.experts.NUMBER.REST. This leaves the number out, as `transformers` does in
// memory, and gives other names as they are.
inline std::string without_expert_number(std::string name) {
  constexpr std::string_view kExperts = ".experts.";
  const size_t at = name.rfind(kExperts);
  if (at == std::string::npos) return name;
  const size_t first = at + kExperts.size(), end = name.find_first_not_of("0123456789", first);
  return end > first && end != std::string::npos && name[end] == '.' ? name.erase(first, end + 1 - first)
                                                                     : name;
}

// One tensor of a Hugging Face model, or of a LoRA adapter.
struct Parameter {
  std::string name;            // as the text-only class of `transformers` has it, prefix included
  std::vector<int64_t> shape;  // in memory: [n] or [rows, columns]. Only matrices are decayed
  Initializer initializer;
  bool stored_transposed = false;  // files hold [columns, rows]
  bool is_adapter = false;
  bool frozen = false;             // set by its group
  bool is_looked_up = false;       // a block's table, which takes part in no product
  bool is_stored_in_fp32 = false;  // whatever the other tensors' dtype, as servers expect

  // Empty, or the shape that files give the same elements in the same order. It starts with shape[0].
  std::vector<int64_t> file_shape;

  // Of an expert's tensor, or of one that follows the experts' loads: the share of all tokens that an even
  // router gives one expert.
  double usage = 1;

  bool follows_loads = false;  // and no optimizer; set by its group

  // Only checkpoints hold it. It is no part of a model's files, and starts from its initializer's mean.
  bool is_statistic = false;

  // Its rows are those of so many equal matrices, each quantized alone: an expert's gate_proj and up_proj.
  int matrices = 1;
  std::optional<Quantization> quantization;  // of a frozen matrix that is kept so

  std::vector<int64_t> checkpoint_shape() const { return file_shape.empty() ? shape : file_shape; }
  std::vector<int64_t> stored_shape() const {
    return stored_transposed ? std::vector{shape[1], shape[0]} : checkpoint_shape();
  }
  int64_t row_length() const { return shape.size() == 1 ? 1 : shape[1]; }
  int64_t elements() const { return shape[0] * row_length(); }
};

inline int64_t count_elements(const std::vector<Parameter>& parameters) {
  int64_t count = 0;
  for (const Parameter& parameter : parameters) count += parameter.elements();
  return count;
}

// What a wrapper puts in place of the two starts that a text model's names have. The default changes nothing.
struct Spelling {
  std::string body = "model.";
  std::string head = "lm_head";

  // Of a tensor or a module. The second gives nothing for a name that is not spelt this way.
  std::string spell(const std::string& name) const { return respell(name, Spelling(), *this).value_or(name); }
  std::optional<std::string> plain(const std::string& spelt) const {
    return respell(spelt, *this, Spelling());
  }

  bool operator==(const Spelling&) const = default;

 private:
  static std::optional<std::string> respell(const std::string& name, const Spelling& from,
                                            const Spelling& to) {
    if (name.starts_with(from.body)) return to.body + name.substr(from.body.size());
    if (name.starts_with(from.head)) return to.head + name.substr(from.head.size());
    return std::nullopt;
  }
};

// How a family's files differ from the names of its parameters.
struct FileNaming {
  std::string optional_prefix;  // files may leave it out, as GPT-2's do "transformer."
  std::string tied_copy;        // may be present though it is no parameter: "lm_head.weight" if tied, else ""
  std::string tied_source;      // the parameter that tied_copy repeats

  // Other than the plain one. A wrapper's start with that of published files, and end with the one in memory.
  std::vector<Spelling> spellings;
  std::string wrapper_class;         // in `transformers`, or "" for a model alone
  std::vector<std::string> carried;  // as in Architecture
  ExpertsSpec::Files experts = ExpertsSpec::Files::separate;

  // Then files have one of those spellings, and all their other tensors are carried.
  bool is_wrapped() const { return !wrapper_class.empty(); }
  Spelling in_files() const { return is_wrapped() ? spellings.front() : Spelling(); }
  Spelling in_memory() const { return is_wrapped() ? spellings.back() : Spelling(); }

  // The plain name, if `spelt` has one of `spellings`.
  std::optional<std::string> plain(const std::string& spelt) const {
    for (const Spelling& spelling : spellings) {
      if (std::optional<std::string> name = spelling.plain(spelt)) return name;
    }
    return std::nullopt;
  }
};

}  // namespace strata::models
