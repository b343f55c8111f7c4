#include "data/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <new>

#include "core/error.h"
#include "core/text.h"
#include "data/tokenizer/unicode.h"

namespace strata::data {
namespace {

// Oniguruma's \s. PCRE2's has U+180E too.
constexpr std::string_view kWhiteSpace =
    R"(\t-\r \x{85}\x{a0}\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000})";

[[noreturn]] void refuse(std::string_view syntax) {
  throw InputError("uses {}, which is not supported", quote(syntax));
}

std::string describe(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// Translates the escape that starts `rest`, and returns its length.
size_t translate_escape(std::string_view rest, bool in_class, std::string& result) {
  const char letter = rest.size() > 1 ? rest[1] : '\0';
  if (letter == 's' || (letter == 'S' && !in_class)) {
    result +=
        in_class ? std::string(kWhiteSpace) : fmt::format("[{}{}]", letter == 'S' ? "^" : "", kWhiteSpace);
    return 2;
  }
  std::string_view escape = rest.substr(0, 2);
  if (letter == 'p' || letter == 'P') {
    escape = rest.substr(0, rest.find('}') + 1);
    const bool is_category = escape.size() == 5 || escape.size() == 6;
    if (!is_category || escape[2] != '{' ||
        std::string_view("LMNPS").find(escape[3]) == std::string_view::npos) {
      refuse(escape.empty() ? rest : escape);
    }
  } else if (std::ispunct(static_cast<unsigned char>(letter)) == 0 &&
             std::string_view("rntf ").find(letter) == std::string_view::npos) {
    refuse(whole_characters(escape));
  }
  result += escape;
  return escape.size();
}

std::string translate(std::string_view expression) {
  std::string result;
  bool in_class = false;
  for (std::string_view rest = expression; !rest.empty();) {
    if (rest[0] == '\\') {
      rest.remove_prefix(translate_escape(rest, in_class, result));
      continue;
    }
    const auto starts_with_any = [&](std::initializer_list<std::string_view> forms) {
      return std::ranges::any_of(forms, [&](auto form) { return rest.starts_with(form); });
    };
    const bool differs = in_class ? starts_with_any({"[", "&&"})
                                  : starts_with_any({"^", "$", "}+", "}?", "{,", "[]", "[^]", "(*", "(?"}) &&
                                        !starts_with_any({"(?:", "(?i:", "(?=", "(?!", "(?>"});
    if (differs) refuse(whole_characters(rest.substr(0, 4)));
    in_class = in_class ? rest[0] != ']' : rest[0] == '[';
    result += rest[0];
    rest.remove_prefix(1);
  }
  return result;
}

}  // namespace

Pattern::Pattern(std::string_view expression) : Pattern(translate(expression), false) {}

Pattern Pattern::literal(std::string_view text) {
  return {std::string(text), true};
}

Pattern::Pattern(const std::string& translated, bool is_literal)
    : has_properties_(!is_literal && (translated.find("\\p{") != std::string::npos ||
                                      translated.find("\\P{") != std::string::npos)) {
  int error = 0;
  PCRE2_SIZE error_offset = 0;
  pcre2_code* code =
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(translated.data()), translated.size(),
                    PCRE2_UTF | (is_literal ? PCRE2_LITERAL : PCRE2_UCP), &error, &error_offset, nullptr);
  if (code == nullptr) throw InputError("is not a valid pattern: {}", describe(error));
  code_.reset(code, pcre2_code_free);
  uint32_t matches_nothing = 0;
  pcre2_pattern_info(code, PCRE2_INFO_MATCHEMPTY, &matches_nothing);
  if (matches_nothing != 0) throw InputError("can match the empty string, which is not supported");
  is_compiled_ = pcre2_jit_compile(code, PCRE2_JIT_COMPLETE) == 0;
}

Pattern::Search::Search(const Pattern& pattern, std::string_view text)
    : pattern_(pattern),
      text_(pattern.has_properties_ ? with_old_characters(text, copy_) : text),
      match_(pcre2_match_data_create(1, nullptr)) {
  if (match_ == nullptr) throw std::bad_alloc();
}

Pattern::Search::~Search() {
  pcre2_match_data_free(match_);
}

std::optional<Pattern::Match> Pattern::Search::next() {
  if (offset_ == text_.size()) return std::nullopt;
  const auto match = pattern_.is_compiled_ ? pcre2_jit_match : pcre2_match;
  const int outcome = match(pattern_.code_.get(), reinterpret_cast<PCRE2_SPTR>(text_.data()), text_.size(),
                            offset_, PCRE2_NO_UTF_CHECK, match_, nullptr);
  if (outcome == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (outcome < 0) {
    throw InputError("The tokenizer's pattern gave up ({}) on the text {}. Shorten that run of characters.",
                     describe(outcome), quote(text_.substr(offset_)));
  }
  const PCRE2_SIZE* ends = pcre2_get_ovector_pointer(match_);
  offset_ = ends[1];
  return Match{ends[0], ends[1]};
}

std::string Pattern::unicode_version() {
  std::array<char, 64> version{};
  pcre2_config(PCRE2_CONFIG_UNICODE_VERSION, version.data());
  return fmt::format("{} {}", version.data(), utf8proc_unicode_version());
}

}  // namespace strata::data
