#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace strata::engine {

// The text of checkpoint::Identity::model. A part that is empty or false is left out, as it is in the
// checkpoints of version 0.1.
struct ModelIdentity {
  static ModelIdentity parse(std::string text);
  std::string to_text() const;

  std::string start;            // the config, a sample of the weights, and LoRA's alpha
  std::vector<int32_t> tokens;  // what model.lora.train_tokens came to
  bool has_adapter_tokenizer = false;
  std::string base_digest;  // of all the weights that it started from, if any are frozen
};

}  // namespace strata::engine
