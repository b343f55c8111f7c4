#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"
#include "data/tokenizer/vocabulary.h"

namespace strata::data {

struct Merge {
  int32_t left;
  int32_t right;
  int32_t result;
};

// A tokenizer.json whose model is BPE.
struct TokenizerFile {
  static constexpr int64_t kMaxBytes = int64_t{256} << 20;

  // `source` names the file in messages.
  static TokenizerFile parse(std::string_view contents, const std::string& source);

  // `contents`, which `parse` has accepted, with `changes` in place of its members of those names.
  static std::string rewrite(std::string_view contents, const Json::Object& changes);

  Json settings;  // all but model.vocab and model.merges
  Vocabulary vocabulary;
  std::vector<Merge> merges;  // the first is applied first
};

}  // namespace strata::data
