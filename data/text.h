#pragma once

// Searching, replacing and reading in text.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace strata::data {

// As string_view::find, but never quadratic.
size_t find_text(std::string_view text, std::string_view part, size_t from = 0);

inline bool has_part(std::string_view text, std::string_view part) {
  return find_text(text, part) != std::string_view::npos;
}

// Where `part` first stands in `text`, from `first` on, without cutting a word or a number in two: "4" is not
// in "14". Gives npos if it does not, or only after very many that do cut one.
size_t find_words(std::string_view text, std::string_view part, size_t first = 0);

// Whether a prompt has this input, which is stripped, written into it. A few letters may be there by chance,
// so they count only at the end of a line, where a prompt's template puts them.
bool quotes_input(std::string_view prompt, std::string_view input);

// Whether `word` is among `words`, which have spaces between them.
bool is_among(std::string_view words, std::string_view word);

std::string replace_all(std::string_view text, std::string_view from, std::string_view to);
std::string with_unix_line_ends(std::string_view text);  // LF for CRLF and CR

// In lower case, with only its letters and digits: "Loss_Mask" is "lossmask".
std::string plain_name(std::string_view name);

// Nothing unless all of the text is a number, and in range.
std::optional<int64_t> parse_integer(std::string_view text, int base = 10);
std::optional<double> parse_real(std::string_view text);

}  // namespace strata::data
