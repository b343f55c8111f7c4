#include "data/tokenizer/pre_tokenizer.h"

#include <cctype>
#include <utility>

#include "core/error.h"
#include "data/text.h"

namespace strata::data {
namespace {

// ByteLevel implies it; it is not in the file.
constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

}  // namespace

PreTokenizer::PreTokenizer(const Section& section) {
  for (const Section& step : section.steps("pretokenizers")) {
    if (is_byte_level_) step.refuse("follows ByteLevel, which is supported only as the last step");
    const std::string type = step["type"].text();
    if (type == "ByteLevel") {
      add_byte_level(step);
    } else if (type == "Metaspace") {
      add_metaspace(step);
    } else if (type == "Split") {
      add_split(step);
    } else if (type == "Digits") {
      steps_.emplace_back(Split{Pattern(step["individual_digits"].flag(false) ? R"(\p{N})" : R"(\p{N}+)")});
    } else {
      step["type"].refuse_unsupported("ByteLevel, Digits, Metaspace and Split");
    }
  }
}

void PreTokenizer::add_byte_level(const Section& step) {
  is_byte_level_ = true;
  if (step["add_prefix_space"].flag(true)) steps_.emplace_back(MarkSpaces{" ", MarkSpaces::Prefix::kAlways});
  if (step["use_regex"].flag(true)) {
    steps_.emplace_back(Split{Pattern(kGpt2Pattern)});
    makes_short_words_ = true;
  }
}

void PreTokenizer::add_metaspace(const Section& step) {
  const std::string marker = step["replacement"].character();
  const Section scheme = step["prepend_scheme"];
  auto prefix = MarkSpaces::Prefix::kAlways;
  if (!step["add_prefix_space"].flag(true) || (!scheme.is_null() && scheme.text() == "never")) {
    prefix = MarkSpaces::Prefix::kNever;
  } else if (!scheme.is_null() && scheme.text() == "first") {
    prefix = MarkSpaces::Prefix::kFirst;
  } else if (!scheme.is_null() && scheme.text() != "always") {
    scheme.refuse_unsupported("always, first and never");
  }
  steps_.emplace_back(MarkSpaces{marker, prefix});
  if (step["split"].flag(true)) {
    const bool needs_escape = std::ispunct(static_cast<unsigned char>(marker[0])) != 0;
    steps_.emplace_back(Split{Pattern(fmt::format("{0}{1}[^{0}{1}]*", needs_escape ? "\\" : "", marker))});
    makes_short_words_ = true;
  }
}

void PreTokenizer::add_split(const Section& step) {
  const Section behavior = step["behavior"];
  auto delimiter = Split::Delimiter::kIsolated;
  if (behavior.text() == "Removed") {
    delimiter = Split::Delimiter::kRemoved;
  } else if (behavior.text() == "MergedWithPrevious") {
    delimiter = Split::Delimiter::kMergedWithPrevious;
  } else if (behavior.text() != "Isolated") {
    behavior.refuse_unsupported("Isolated, Removed and MergedWithPrevious");
  }
  const bool is_inverted = step["invert"].flag(false);
  const bool is_literal = step["pattern"]["Regex"].is_null();
  const Section pattern = step["pattern"][is_literal ? "String" : "Regex"];
  const std::string& text = pattern.text();
  try {
    steps_.emplace_back(Split{is_literal ? Pattern::literal(text) : Pattern(text), delimiter, is_inverted});
  } catch (const InputError& problem) {
    pattern.refuse(problem.what());
  }
  makes_short_words_ = makes_short_words_ || !is_literal;
}

void PreTokenizer::run(size_t step, Stretch stretch, const WordSink& sink) const {
  if (stretch.text.empty()) return;
  if (step == steps_.size()) return sink(stretch.text);
  if (const auto* marking = std::get_if<MarkSpaces>(&steps_[step])) {
    std::string text = replace_all(stretch.text, " ", marking->marker);
    const bool wants_prefix =
        (marking->prefix == MarkSpaces::Prefix::kAlways && stretch.after != Stretch::After::kCut) ||
        (marking->prefix == MarkSpaces::Prefix::kFirst && stretch.after == Stretch::After::kNothing);
    if (wants_prefix && !text.starts_with(marking->marker)) text.insert(0, marking->marker);
    return run(step + 1, {text, stretch.after}, sink);
  }
  run_split(step, stretch, sink);
}

void PreTokenizer::run_split(size_t step, Stretch stretch, const WordSink& sink) const {
  const auto& split = std::get<Split>(steps_[step]);
  size_t begin = 0, done = 0;  // the text between these is held back, for a delimiter that may join it
  const auto hand_over = [&] {
    if (begin < done) run(step + 1, stretch.slice(std::exchange(begin, done), done), sink);
  };
  const auto take_until = [&](size_t end, bool is_match) {
    if (end == done) return;
    const bool is_delimiter = is_match != split.is_inverted;
    if (!is_delimiter || split.delimiter != Split::Delimiter::kMergedWithPrevious) hand_over();
    done = end;
    if (is_delimiter && split.delimiter == Split::Delimiter::kRemoved) begin = end;
    if (is_delimiter) hand_over();
  };
  Pattern::Search search(split.pattern, stretch.text);
  while (const auto match = search.next()) {
    take_until(match->begin, false);
    take_until(match->end, true);
  }
  take_until(stretch.text.size(), false);
  hand_over();
}

std::string PreTokenizer::space_marker() const {
  for (const Step& step : steps_) {
    const auto* marking = std::get_if<MarkSpaces>(&step);
    if (marking != nullptr && marking->marker != " ") return marking->marker;
  }
  return {};
}

}  // namespace strata::data
