#include "launcher/terminal_text.h"

#include <fmt/core.h>
#include <utf8proc.h>

#include <ctime>

namespace strata::launcher {
namespace {

struct Character {
  int32_t code = -1;  // -1: a byte that is not UTF-8
  size_t bytes = 1;
};

Character first_character(std::string_view text) {
  int32_t code = 0;
  const auto bytes = utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()),
                                      static_cast<utf8proc_ssize_t>(text.size()), &code);
  return bytes > 0 ? Character{code, static_cast<size_t>(bytes)} : Character{};
}

bool is_command(int32_t code) {
  const bool turns_direction = (code >= 0x202a && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  return turns_direction || (utf8proc_category(code) == UTF8PROC_CATEGORY_CC && code != '\n' && code != '\t');
}

}  // namespace

std::string neutralize(std::string_view text) {
  std::string neutral;
  while (!text.empty()) {
    const Character next = first_character(text);
    if (next.code >= 0 && !is_command(next.code)) {
      neutral += text.substr(0, next.bytes);
    } else if (next.bytes == 1) {
      neutral += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    } else {
      neutral += fmt::format("\\u{:04x}", next.code);
    }
    text.remove_prefix(next.bytes);
  }
  return neutral;
}

std::string neutralize_line(std::string_view text) {
  std::string line;
  for (const char letter : neutralize(text)) {
    line += letter == '\n' ? "\\n" : letter == '\t' ? "\\t" : std::string(1, letter);
  }
  return line;
}

std::string_view fit_columns(std::string_view text, int64_t columns) {
  size_t length = 0;
  while (length < text.size()) {
    const Character next = first_character(text.substr(length));
    columns -= next.code < 0 ? 1 : utf8proc_charwidth(next.code);
    if (columns < 0) break;
    length += next.bytes;
  }
  return text.substr(0, length);
}

std::string format_utc(int64_t unix_seconds, const char* pattern) {
  const std::time_t time = unix_seconds;
  std::tm parts{};
  char text[64] = "";
  if (::gmtime_r(&time, &parts) != nullptr) std::strftime(text, sizeof text, pattern, &parts);
  return text;
}

}  // namespace strata::launcher
