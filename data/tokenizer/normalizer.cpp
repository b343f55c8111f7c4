#include "data/tokenizer/normalizer.h"

#include "data/text.h"
#include "data/tokenizer/unicode.h"

namespace strata::data {

Normalizer::Normalizer(const Section& section) {
  for (const Section& step : section.steps("normalizers")) {
    const std::string type = step["type"].text();
    if (type == "NFC") {
      steps_.push_back({Step::Kind::kNfc});
    } else if (type == "Prepend") {
      steps_.push_back({.kind = Step::Kind::kPrepend, .to = step["prepend"].character()});
    } else if (type == "Replace") {
      const Section from = step["pattern"]["String"];
      if (from.is_null()) step["pattern"].refuse_unsupported("a String in Replace");
      steps_.push_back({Step::Kind::kReplace, from.character(), step["content"].character()});
    } else {
      step["type"].refuse_unsupported("NFC, Prepend and Replace");
    }
  }
}

std::string_view Normalizer::apply(Stretch stretch, std::string& storage) const {
  std::string_view text = stretch.text;
  for (const Step& step : steps_) {
    if (step.kind == Step::Kind::kNfc) {
      text = storage = to_nfc(text);
    } else if (step.kind == Step::Kind::kReplace) {
      text = storage = replace_all(text, step.from, step.to);
    } else if (!text.empty() && stretch.after != Stretch::After::kCut) {
      text = storage = step.to + std::string(text);
    }
  }
  return text;
}

std::string Normalizer::space_marker() const {
  for (const Step& step : steps_) {
    if (step.from == " ") return step.to;
  }
  return {};
}

}  // namespace strata::data
