#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "data/tokenizer/pattern.h"
#include "data/tokenizer/section.h"
#include "data/tokenizer/stretch.h"

namespace strata::data {

// The "pre_tokenizer" of tokenizer.json: splits text into words, across which nothing merges.
class PreTokenizer {
 public:
  using WordSink = std::function<void(std::string_view)>;

  explicit PreTokenizer(const Section& section);

  // The words of a byte-level tokenizer are plain bytes, not yet spelt in its alphabet.
  void split(Stretch stretch, const WordSink& sink) const { run(0, stretch, sink); }

  bool is_byte_level() const { return is_byte_level_; }
  bool makes_short_words() const { return makes_short_words_; }

  // What a space becomes, or "" if it stays.
  std::string space_marker() const;

 private:
  // Replaces spaces by a marker, and puts one in front of text that has none there.
  struct MarkSpaces {
    enum class Prefix { kNever, kFirst, kAlways };
    std::string marker;
    Prefix prefix;
  };
  // Cuts text into delimiters and what lies between them.
  struct Split {
    enum class Delimiter { kIsolated, kRemoved, kMergedWithPrevious };
    Pattern pattern;
    Delimiter delimiter = Delimiter::kIsolated;
    bool is_inverted = false;  // the delimiters are the gaps between the matches
  };
  using Step = std::variant<MarkSpaces, Split>;

  void add_byte_level(const Section& step);
  void add_metaspace(const Section& step);
  void add_split(const Section& step);
  void run(size_t step, Stretch stretch, const WordSink& sink) const;
  void run_split(size_t step, Stretch stretch, const WordSink& sink) const;

  std::vector<Step> steps_;
  bool is_byte_level_ = false;
  bool makes_short_words_ = false;
};

}  // namespace strata::data
