#include "data/tokenizer/tokenizer_file.h"

#include <simdjson.h>

#include "core/error.h"
#include "core/text.h"
#include "data/tokenizer/section.h"

namespace strata::data {
namespace {

namespace dom = simdjson::dom;

Json without_tables(dom::object object, const std::string& source) {
  constexpr size_t kMaxKeys = 256;
  if (object.size() > kMaxKeys) {
    throw InputError("{}: not a tokenizer.json: it has more than {} settings.", source, kMaxKeys);
  }
  Json settings = Json::Object{};
  for (const dom::key_value_pair member : object) {
    if (member.key == "vocab" || member.key == "merges") continue;
    dom::object model;
    const bool is_model = member.key == "model" && member.value.get(model) == simdjson::SUCCESS;
    settings.set(member.key, is_model ? without_tables(model, source)
                                      : Json::parse(simdjson::minify(member.value), source));
  }
  return settings;
}

Vocabulary read_vocabulary(dom::object tokens, const std::string& source) {
  Vocabulary vocabulary(static_cast<int64_t>(tokens.size()));
  for (const dom::key_value_pair token : tokens) {
    int64_t id = 0;
    if (token.value.get(id) != simdjson::SUCCESS || id < 0 || id >= Vocabulary::kMaxSize) {
      throw InputError("{}: the id of {} in model.vocab must be from 0 to {}.", source, quote(token.key),
                       Vocabulary::kMaxSize - 1);
    }
    if (!vocabulary.add(token.key, static_cast<int32_t>(id))) {
      throw InputError("{}: model.vocab repeats the token {} or its id, {}.", source, quote(token.key), id);
    }
  }
  return vocabulary;
}

// A merge is "left right" or ["left", "right"].
bool split_merge(dom::element merge, std::string_view& left, std::string_view& right) {
  if (dom::array pair; merge.get(pair) == simdjson::SUCCESS) {
    return pair.size() == 2 && pair.at(0).get(left) == simdjson::SUCCESS &&
           pair.at(1).get(right) == simdjson::SUCCESS;
  }
  std::string_view line;
  if (merge.get(line) != simdjson::SUCCESS) return false;
  const size_t space = line.find(' ');
  if (space == std::string_view::npos || space != line.rfind(' ')) return false;
  left = line.substr(0, space);
  right = line.substr(space + 1);
  return true;
}

std::vector<Merge> read_merges(dom::array list, const Vocabulary& vocabulary, const std::string& source) {
  std::vector<Merge> merges;
  merges.reserve(list.size());
  const auto id_of = [&](std::string_view token) {
    const int32_t id = vocabulary.find(token);
    if (id == Vocabulary::kNone) {
      throw InputError("{}: model.merges[{}] needs the token {}, which is not in model.vocab.", source,
                       merges.size(), quote(token));
    }
    return id;
  };
  std::string joined;
  for (const dom::element merge : list) {
    if (std::string_view line; merge.get(line) == simdjson::SUCCESS && line.starts_with("#version")) continue;
    std::string_view left, right;
    if (!split_merge(merge, left, right) || left.empty() || right.empty()) {
      throw InputError("{}: model.merges[{}] must be two tokens.", source, merges.size());
    }
    joined.assign(left).append(right);
    merges.push_back({id_of(left), id_of(right), id_of(joined)});
  }
  return merges;
}

}  // namespace

TokenizerFile TokenizerFile::parse(std::string_view contents, const std::string& source) {
  dom::parser parser;
  dom::element root;
  simdjson::error_code error = parser.allocate(contents.size(), Json::kMaxDepth);
  if (error == simdjson::SUCCESS) error = parser.parse(contents.data(), contents.size()).get(root);
  if (error != simdjson::SUCCESS) {
    Json::parse(contents, source);  // the slower parser names the line
    throw InputError("{}: not valid JSON: {}", source, simdjson::error_message(error));
  }
  dom::object top, model, tokens;
  if (root.get(top) != simdjson::SUCCESS || top["model"].get(model) != simdjson::SUCCESS) {
    throw InputError("{}: not a tokenizer.json: it has no \"model\" object.", source);
  }
  Json settings = without_tables(top, source);
  const Section type = Section(settings, source)["model"]["type"];
  if (!type.is_null() && type.text() != "BPE") type.refuse_unsupported("BPE");
  dom::array list;
  if (model["vocab"].get(tokens) != simdjson::SUCCESS || model["merges"].get(list) != simdjson::SUCCESS) {
    throw InputError(
        "{}: the model lacks \"vocab\" or \"merges\". Strata supports BPE, not WordPiece or Unigram.",
        source);
  }
  Vocabulary vocabulary = read_vocabulary(tokens, source);
  std::vector<Merge> merges = read_merges(list, vocabulary, source);
  return {std::move(settings), std::move(vocabulary), std::move(merges)};
}

std::string TokenizerFile::rewrite(std::string_view contents, const Json::Object& changes) {
  dom::parser parser;
  dom::object top;
  STRATA_CHECK(parser.parse(contents.data(), contents.size()).get(top) == simdjson::SUCCESS);
  std::string text;
  const auto append = [&](std::string_view key, const std::string& value) {
    text += (text.empty() ? "{" : ",\n") + Json(std::string(key)).dump() + ":" + value;
  };
  for (const auto& [key, value] : changes) append(key, value.dump());
  const Json changed = changes;
  for (const dom::key_value_pair member : top) {
    if (changed.find(member.key) == nullptr) append(member.key, simdjson::minify(member.value));
  }
  return text + "}\n";
}

}  // namespace strata::data
