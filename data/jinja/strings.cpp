#include "data/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>

#include "data/tokenizer/unicode.h"

namespace strata::data::jinja {
namespace {

bool is_stripped(std::string_view character, const std::string* set) {
  return set != nullptr ? set->find(character) != std::string::npos
                        : is_space(character_at(character, 0).code);
}

utf8proc_category_t category_of(char32_t code) {
  return utf8proc_category(static_cast<utf8proc_int32_t>(code));
}

bool is_alphabetic(char32_t code) {
  return category_of(code) >= UTF8PROC_CATEGORY_LU && category_of(code) <= UTF8PROC_CATEGORY_LO;
}

bool is_lower(char32_t code) {
  return category_of(code) == UTF8PROC_CATEGORY_LL;
}

bool is_cased(char32_t code) {
  return category_of(code) >= UTF8PROC_CATEGORY_LU && category_of(code) <= UTF8PROC_CATEGORY_LT;
}

bool is_decimal(char32_t code) {
  return category_of(code) == UTF8PROC_CATEGORY_ND;
}

// Also those that are raised, lowered or circled. utf8proc does not have this property.
bool is_any_digit(char32_t code) {
  constexpr std::pair<char32_t, char32_t> kRanges[] = {
      {0xb2, 0xb3},     {0xb9, 0xb9},       {0x1369, 0x1371},   {0x19da, 0x19da},   {0x2070, 0x2070},
      {0x2074, 0x2079}, {0x2080, 0x2089},   {0x2460, 0x2468},   {0x2474, 0x247c},   {0x2488, 0x2490},
      {0x24ea, 0x24ea}, {0x24f5, 0x24fd},   {0x24ff, 0x24ff},   {0x2776, 0x277e},   {0x2780, 0x2788},
      {0x278a, 0x2792}, {0x10a40, 0x10a43}, {0x10e60, 0x10e68}, {0x11052, 0x1105a}, {0x1f100, 0x1f10a}};
  return is_decimal(code) || std::ranges::any_of(kRanges, [&](const auto& range) {
           return code >= range.first && code <= range.second;
         });
}

bool is_numeric(char32_t code) {
  constexpr std::u32string_view kHanNumerals =
      U"零一二三四五六七八九十百千万萬亿億兆廿卅壹贰貳叁參肆伍陆陸柒捌玖拾佰仟";
  return (category_of(code) >= UTF8PROC_CATEGORY_ND && category_of(code) <= UTF8PROC_CATEGORY_NO) ||
         kHanNumerals.find(code) != std::u32string_view::npos;
}

// A capital sigma that ends a word has a small form of its own.
bool is_final_sigma(std::string_view text, size_t at) {
  const auto [code, bytes] = character_at(text, at);
  return code == U'Σ' && at > 0 && is_cased(character_before(text, at).code) &&
         (at + bytes == text.size() || !is_cased(character_at(text, at + bytes).code));
}

template <typename IsUpper>
std::string change_case(std::string_view text, const IsUpper& is_upper) {
  std::string result;
  for (size_t at = 0; at < text.size(); at += character_at(text, at).bytes) {
    const auto code = static_cast<utf8proc_int32_t>(character_at(text, at).code);
    if (code == U'ß' && is_upper(at)) {
      result += "SS";
    } else if (is_upper(at)) {
      append_utf8(utf8proc_toupper(code), result);
    } else if (code == U'İ') {
      result += "i\u0307";
    } else {
      append_utf8(is_final_sigma(text, at) ? U'ς' : utf8proc_tolower(code), result);
    }
  }
  return result;
}

std::string fold_case(std::string_view text) {
  std::string result;
  for (const char32_t code : to_characters(text)) {
    utf8proc_int32_t folded[4];  // three at the most
    const utf8proc_ssize_t count = utf8proc_decompose_char(static_cast<utf8proc_int32_t>(code), folded,
                                                           std::ssize(folded), UTF8PROC_CASEFOLD, nullptr);
    for (utf8proc_ssize_t i = 0; i < std::min(count, std::ssize(folded)); ++i) append_utf8(folded[i], result);
  }
  return result;
}

std::string to_title_case(std::string_view text) {
  return capitalize(text, [](char32_t before) { return !is_cased(before); });
}

}  // namespace

std::string_view strip_left(std::string_view text, const std::string* set) {
  while (!text.empty() && is_stripped(text.substr(0, character_at(text, 0).bytes), set))
    text.remove_prefix(character_at(text, 0).bytes);
  return text;
}

std::string_view strip_right(std::string_view text, const std::string* set) {
  while (!text.empty()) {
    const size_t last = text.size() - character_before(text, text.size()).bytes;
    if (!is_stripped(text.substr(last), set)) break;
    text = text.substr(0, last);
  }
  return text;
}

std::string_view strip(std::string_view text, const std::string* set) {
  return strip_left(strip_right(text, set), set);
}

bool is_space(char32_t code) {
  return is_white_space(code) || (code >= 0x1c && code <= 0x1f);
}

bool is_printable(char32_t code) {
  return code == ' ' ||
         (category_of(code) != UTF8PROC_CATEGORY_CN && category_of(code) < UTF8PROC_CATEGORY_ZS);
}

bool is_word_letter(char32_t code) {
  return code == '_' || is_alphabetic(code) || is_numeric(code);
}

std::u32string to_characters(std::string_view text) {
  std::u32string characters;
  for (size_t at = 0; at < text.size(); at += character_at(text, at).bytes)
    characters += character_at(text, at).code;
  return characters;
}

std::string to_utf8(std::u32string_view characters) {
  std::string text;
  for (const char32_t code : characters) append_utf8(code, text);
  return text;
}

std::optional<bool> classify(std::string_view text, std::string_view name) {
  const std::u32string codes = to_characters(text);
  const auto all = [&](bool (*test)(char32_t)) { return !codes.empty() && std::ranges::all_of(codes, test); };
  if (name == "isalpha") return all(is_alphabetic);
  if (name == "isalnum") return all([](char32_t code) { return code != '_' && is_word_letter(code); });
  if (name == "isdecimal") return all(is_decimal);
  if (name == "isdigit") return all(is_any_digit);
  if (name == "isnumeric") return all(is_numeric);
  if (name == "isspace") return all(is_space);
  if (name == "isprintable") return codes.empty() || all(is_printable);
  if (name == "isascii") return codes.size() == text.size();
  if (name == "isidentifier")
    return all([](char32_t code) { return code == '_' || is_alphabetic(code) || is_decimal(code); }) &&
           !is_decimal(codes[0]);
  const bool has_case = std::ranges::any_of(codes, is_cased);
  if (name == "islower")
    return has_case && all([](char32_t code) { return is_lower(code) || !is_cased(code); });
  if (name == "isupper") return has_case && std::ranges::none_of(codes, is_lower);
  if (name == "istitle") return has_case && to_title_case(text) == text;
  return std::nullopt;
}

int64_t count_characters(std::string_view text) {
  return std::ssize(text) - std::ranges::count_if(text, is_continuation_byte);
}

std::string escape_html(std::string_view text) {
  constexpr std::string_view kLetters = "&<>\"'";
  constexpr std::string_view kEntities[] = {"&amp;", "&lt;", "&gt;", "&#34;", "&#39;"};
  std::string escaped;
  for (const char& letter : text) {
    const size_t which = kLetters.find(letter);
    escaped += which < kLetters.size() ? kEntities[which] : std::string_view(&letter, 1);
  }
  return escaped;
}

std::string to_lower_case(std::string_view text) {
  return change_case(text, [](size_t /*at*/) { return false; });
}

std::string capitalize(std::string_view text, bool (*starts_word)(char32_t before)) {
  return change_case(text,
                     [&](size_t at) { return at == 0 || starts_word(character_before(text, at).code); });
}

std::optional<std::string> convert_case(std::string_view text, std::string_view name) {
  if (name == "upper") return change_case(text, [](size_t /*at*/) { return true; });
  if (name == "lower") return to_lower_case(text);
  if (name == "swapcase")
    return change_case(text, [&](size_t at) { return is_lower(character_at(text, at).code); });
  if (name == "casefold") return fold_case(text);
  if (name == "title") return to_title_case(text);
  if (name == "capitalize") return capitalize(text, [](char32_t /*before*/) { return false; });
  return std::nullopt;
}

}  // namespace strata::data::jinja
