#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "core/json.h"

namespace strata::models {

// What a model's family made of its config, which decides how an export may spell that.
struct ConfigUse {
  bool is_built_in = false;       // a family that a program brought may give any key a meaning of its own
  bool has_plain_rope = false;    // one RoPE of whole heads, which Strata read and `transformers` 4 knows too
  bool defaults_padding = false;  // an absent pad_token_id stands for some token
  int64_t max_positions = 0;
  std::set<std::string> keys;  // that the family asked for
  Json default_rope;           // the rope_parameters that stand for absent ones, if the family has any
};

}  // namespace strata::models
