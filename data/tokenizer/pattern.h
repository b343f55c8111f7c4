#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

struct pcre2_real_code_8;
struct pcre2_real_match_data_8;

namespace strata::data {

// A regular expression of tokenizer.json. These are written for Oniguruma and run here by PCRE2, so syntax
// whose meaning differs between the two is translated, or refused with an InputError.
class Pattern {
 public:
  explicit Pattern(std::string_view expression);
  static Pattern literal(std::string_view text);

  struct Match {
    size_t begin;
    size_t end;
  };

  // The matches in one text, from left to right. None is empty.
  class Search {
   public:
    Search(const Pattern& pattern, std::string_view text);
    Search(const Search&) = delete;
    Search& operator=(const Search&) = delete;
    ~Search();

    std::optional<Match> next();

   private:
    const Pattern& pattern_;
    std::string copy_;
    std::string_view text_;
    size_t offset_ = 0;
    pcre2_real_match_data_8* match_;
  };

  // The versions of the Unicode tables on which ids depend.
  static std::string unicode_version();

 private:
  Pattern(const std::string& translated, bool is_literal);

  std::shared_ptr<pcre2_real_code_8> code_;
  bool has_properties_ = false;
  bool is_compiled_ = false;  // to machine code
};

}  // namespace strata::data
