#pragma once

// Python's operations on text, which count characters and not bytes.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace strata::data::jinja {

// Without white space, or else without the characters in `set`.
std::string_view strip_left(std::string_view text, const std::string* set = nullptr);
std::string_view strip_right(std::string_view text, const std::string* set = nullptr);
std::string_view strip(std::string_view text, const std::string* set = nullptr);

bool is_space(char32_t code);
bool is_printable(char32_t code);
bool is_word_letter(char32_t code);  // \w
int64_t count_characters(std::string_view text);

std::u32string to_characters(std::string_view text);
std::string to_utf8(std::u32string_view characters);

// The answer of the method `name`, such as isdigit or upper; nothing if there is no such method.
std::optional<bool> classify(std::string_view text, std::string_view name);
std::optional<std::string> convert_case(std::string_view text, std::string_view name);

std::string escape_html(std::string_view text);
std::string to_lower_case(std::string_view text);

// Lower case, but for the first letter and each that `starts_word` says of the character before it.
std::string capitalize(std::string_view text, bool (*starts_word)(char32_t before));

}  // namespace strata::data::jinja
