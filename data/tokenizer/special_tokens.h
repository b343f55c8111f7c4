#pragma once

// The added and special tokens of a tokenizer, gathered from all of its files as `transformers` gathers them.

#include <optional>
#include <string>
#include <vector>

#include "data/tokenizer/added_tokens.h"
#include "data/tokenizer/companions.h"

namespace strata::data {

struct SpecialTokens {
  std::vector<AddedToken> added;  // every token that is found in text whole
  std::vector<NamedToken> named;  // the seven usual names, then the model's own
  std::vector<std::string> unnamed;
  std::optional<int32_t> end_of_sequence;
  bool changes_ids = false;  // whether tokenizer.json alone would give other ids
};

// `root` is tokenizer.json.
SpecialTokens gather_special_tokens(const Section& root, const Vocabulary& vocabulary,
                                    const Companions& companions);

// False for a name of the model's own, such as image_token.
bool is_usual_token_name(std::string_view name);

}  // namespace strata::data
