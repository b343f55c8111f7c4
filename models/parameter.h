#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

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

// One tensor of a Hugging Face model, or of a LoRA adapter.
struct Parameter {
  std::string name;            // as `transformers` saves it, prefix included
  std::vector<int64_t> shape;  // in memory: [n] or [rows, columns]. Only matrices are decayed
  Initializer initializer;
  bool stored_transposed = false;  // files hold [columns, rows]
  bool is_adapter = false;
  bool frozen = false;        // set by its group
  bool is_looked_up = false;  // a block's table, which takes part in no product
  std::vector<int64_t> file_shape;

  int64_t row_length() const { return shape.size() == 1 ? 1 : shape[1]; }
  int64_t elements() const { return shape[0] * row_length(); }
};

inline int64_t count_elements(const std::vector<Parameter>& parameters) {
  int64_t count = 0;
  for (const Parameter& parameter : parameters) count += parameter.elements();
  return count;
}

// How a family's files differ from the names of its parameters.
struct FileNaming {
  std::string optional_prefix;  // files may leave it out, as GPT-2's do "transformer."
  std::string tied_copy;        // may be present though it is no parameter: "lm_head.weight" if tied, else ""
  std::string tied_source;      // the parameter that tied_copy repeats
};

}  // namespace strata::models
