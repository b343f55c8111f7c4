#include "data/tokenizer/section.h"

#include "core/error.h"
#include "core/text.h"
#include "data/tokenizer/unicode.h"
#include "data/tokenizer/vocabulary.h"

namespace strata::data {

Section Section::operator[](std::string_view key) const {
  if (!is_null() && value_->object() == nullptr) refuse("must be an object");
  return {is_null() ? nullptr : value_->find(key), file_,
          name_.empty() ? std::string(key) : fmt::format("{}.{}", name_, key)};
}

const std::string& Section::text() const {
  if (!is_text()) refuse("must be a string");
  return *value_->string();
}

const std::string& Section::character() const {
  if (text().empty() || character_at(text(), 0).bytes != text().size()) refuse_unsupported("one character");
  return text();
}

bool Section::flag(bool if_null) const {
  if (is_null()) return if_null;
  if (value_->boolean() == nullptr) refuse("must be true or false");
  return *value_->boolean();
}

int32_t Section::token_id() const {
  const int64_t* id = is_null() ? nullptr : value_->integer();
  if (id == nullptr || *id < 0 || *id >= Vocabulary::kMaxSize) {
    refuse(fmt::format("must be a token id from 0 to {}", Vocabulary::kMaxSize - 1));
  }
  return static_cast<int32_t>(*id);
}

std::vector<Section> Section::items() const {
  std::vector<Section> items;
  if (is_null()) return items;
  if (!is_list()) refuse("must be a list");
  for (const Json& item : *value_->array()) {
    items.push_back({&item, file_, fmt::format("{}[{}]", name_, items.size())});
  }
  return items;
}

std::vector<std::pair<std::string, Section>> Section::members() const {
  std::vector<std::pair<std::string, Section>> members;
  if (is_null()) return members;
  if (!is_object()) refuse("must be an object");
  for (const auto& [key, value] : *value_->object())
    members.emplace_back(key, Section(&value, file_, name_.empty() ? key : fmt::format("{}.{}", name_, key)));
  return members;
}

std::vector<Section> Section::steps(std::string_view key) const {
  constexpr size_t kMaxSteps = 32;
  if (is_null()) return {};
  if ((*this)["type"].text() != "Sequence") return {*this};
  std::vector<Section> steps;
  for (const Section& item : (*this)[key].items()) {
    for (Section& step : item.steps(key)) steps.push_back(std::move(step));
    if (steps.size() > kMaxSteps)
      refuse(fmt::format("has more than {} steps, which is the limit", kMaxSteps));
  }
  return steps;
}

void Section::refuse(std::string_view problem) const {
  throw InputError("{}: {} {}.", file_, name_.empty() ? "the file" : name_, problem);
}

void Section::refuse_unsupported(std::string_view supported) const {
  const std::string value = is_null() ? "missing" : quote(is_text() ? text() : value_->dump());
  refuse(fmt::format("is {}, which is not supported. Strata supports {}", value, supported));
}

}  // namespace strata::data
