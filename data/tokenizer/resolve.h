#pragma once

// `AutoTokenizer` does not take a tokenizer.json as it is: the files beside it add tokens and change options,
// and versions 4 and 5 of `transformers` heed different ones. So what those files say is folded into
// tokenizer.json once, and the config that is saved with it leaves neither version anything to change.

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/tokenizer.h"
#include "data/tokenizer/added_tokens.h"
#include "data/tokenizer/companions.h"
#include "data/tokenizer/tokenizer_file.h"

namespace strata::data {

// The added and special tokens of a tokenizer, gathered from all of its files as `transformers` gathers them.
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

struct ResolvedTokenizer {
  FolderContents files;  // tokenizer.json keeps its bytes, and so its fingerprint, unless some ids change
  SpecialTokens tokens;
  ChatTemplates chat_templates;
  bool splits_special_tokens = false;  // the text of a special token is encoded as ordinary text
  std::string qwen_class;              // the class of Qwen's that would rebuild it unchanged, if any
};

// `file` is `contents` parsed, from `path`. Its settings are brought up to date.
ResolvedTokenizer resolve_tokenizer(std::string contents, TokenizerFile& file,
                                    const std::filesystem::path& path);

}  // namespace strata::data
