#pragma once

#include <string_view>

namespace strata::data {

// Where `part` first stands in `text`, from `first` on, without cutting a word or a number in two: "4" is not
// in "14". Gives npos if it does not, or only after very many that do cut one.
size_t find_words(std::string_view text, std::string_view part, size_t first = 0);

// Whether a prompt has this input written into it. A few letters may be there by chance, so they count only
// at the end of a line, where a prompt's template puts them.
bool quotes_input(std::string_view prompt, std::string_view input);

}  // namespace strata::data
