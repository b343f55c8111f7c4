#include <algorithm>
#include <cctype>
#include <charconv>

#include "core/error.h"
#include "core/text.h"
#include "data/jinja/strings.h"
#include "data/jinja/syntax.h"
#include "data/text.h"
#include "data/tokenizer/unicode.h"

namespace strata::data::jinja {
namespace {

bool is_digit(char letter) {
  return letter >= '0' && letter <= '9';
}

bool is_name_letter(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_';
}

class Lexer {
 public:
  Lexer(std::string_view source, std::string_view origin) : rest_(source), origin_(origin) {}

  std::vector<Token> run() {
    while (!rest_.empty()) {
      read_text(next_opening());
      if (rest_.empty()) break;
      const char opening = rest_[1];
      take(peek(2) == '-' || peek(2) == '+' ? 3 : 2);
      if (opening == '#') {
        skip_comment();
      } else {
        read_tag(opening == '%');
      }
    }
    add(Token::Kind::end, "");
    return std::move(tokens_);
  }

 private:
  [[noreturn]] void refuse(std::string_view cause) const {
    throw InputError("{}:{}: {}.", origin_, line_, cause);
  }

  char peek(size_t offset) const { return offset < rest_.size() ? rest_[offset] : '\0'; }
  void add(Token::Kind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line_}); }

  std::string_view take(size_t bytes) {
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    if (!taken.empty()) is_at_line_start_ = taken.back() == '\n';
    return taken;
  }

  void skip_space() { take(rest_.size() - strip_left(rest_).size()); }

  size_t next_opening() const {
    size_t end = 0;
    while ((end = rest_.find('{', end)) != std::string::npos &&
           std::string_view("{%#").find(peek(end + 1)) == std::string::npos)
      ++end;
    return end;
  }

  void read_text(size_t end) {
    std::string_view text = rest_.substr(0, end);
    if (end != std::string::npos && peek(end + 2) == '-') {
      text = strip_right(text);
    } else if (end != std::string::npos && peek(end + 1) != '{' && peek(end + 2) != '+') {
      const size_t line_start = text.rfind('\n') + 1;
      if ((line_start > 0 || is_at_line_start_) && strip_left(text.substr(line_start)).empty())
        text = text.substr(0, line_start);
    }
    if (!text.empty()) add(Token::Kind::text, text);
    take(end);
  }

  // After a closing delimiter, whose sign is -, + or neither.
  void trim_after(char sign, bool is_block) {
    if (sign == '-') skip_space();
    if (sign != '-' && sign != '+' && is_block && rest_.starts_with('\n')) take(1);
  }

  void skip_comment() {
    const size_t end = rest_.find("#}");
    if (end == std::string::npos) refuse("the comment is never closed");
    const char sign = end > 0 ? rest_[end - 1] : ' ';
    take(end + 2);
    trim_after(sign, true);
  }

  void read_tag(bool is_block) {
    add(is_block ? Token::Kind::open_tag : Token::Kind::open_output, "");
    for (int braces = 0;;) {
      skip_space();
      if (rest_.empty()) refuse("the template ends inside a tag");
      const char first = rest_[0];
      const size_t sign = first == '-' || (first == '+' && is_block) ? 1 : 0;
      if (braces == 0 && rest_.substr(sign).starts_with(is_block ? "%}" : "}}")) {
        add(Token::Kind::close, take(sign + 2));
        const bool is_raw = drop_bare_tag("raw");
        trim_after(first, is_block && !is_raw);
        if (is_raw) read_raw();
        return;
      }
      braces += first == '{' ? 1 : first == '}' ? -1 : 0;
      if (first == '"' || first == '\'') {
        read_string();
      } else if (is_digit(first)) {
        read_number();
      } else if (is_name_letter(first)) {
        add(Token::Kind::name, take(std::ranges::find_if_not(rest_, is_name_letter) - rest_.begin()));
      } else {
        read_symbol();
      }
    }
  }

  // If the last tag is just `name`.
  bool drop_bare_tag(std::string_view name) {
    const auto tag = tokens_.end() - std::min<ptrdiff_t>(std::ssize(tokens_), 3);
    if (tag->kind != Token::Kind::open_tag || tag[1].kind != Token::Kind::name || tag[1].text != name)
      return false;
    tokens_.erase(tag, tokens_.end());
    return true;
  }

  void read_raw() {
    size_t end = 0;
    const auto opening_bytes = [&](size_t at) -> size_t {
      return peek(at + 2) == '-' || peek(at + 2) == '+' ? 3 : 2;
    };
    while ((end = rest_.find("{%", end)) != std::string::npos &&
           !strip_left(rest_.substr(end + opening_bytes(end))).starts_with("endraw"))
      ++end;
    if (end == std::string::npos) refuse("'raw' is never closed");
    read_text(end);
    take(opening_bytes(0));
    read_tag(true);
    drop_bare_tag("endraw");
  }

  void read_symbol() {
    for (const std::string_view pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (rest_.starts_with(pair)) return add(Token::Kind::symbol, take(2));
    }
    if (std::string_view("+-*/%~<>=()[]{}.,:|").find(rest_[0]) == std::string::npos)
      refuse(fmt::format("{} is not expected here", quote(rest_.substr(0, character_at(rest_, 0).bytes))));
    add(Token::Kind::symbol, take(1));
  }

  void read_number() {
    size_t end = 0;
    const auto skip_digits = [&](size_t from) {
      if (!is_digit(peek(from))) return;
      for (end = from; is_digit(peek(end)) || (peek(end) == '_' && is_digit(peek(end + 1)));) ++end;
    };
    if (peek(0) == '0' && std::string_view("xXoObB").find(peek(1)) != std::string::npos)
      return add(Token::Kind::number, take(std::ranges::find_if_not(rest_, is_name_letter) - rest_.begin()));
    skip_digits(0);
    if (tokens_.back().kind != Token::Kind::symbol || tokens_.back().text != ".") {  // not as in a.0.1
      if (peek(end) == '.') skip_digits(end + 1);
      if (peek(end) == 'e' || peek(end) == 'E')
        skip_digits(end + (peek(end + 1) == '-' || peek(end + 1) == '+' ? 2 : 1));
    }
    add(Token::Kind::number, take(end));
  }

  void read_string() {
    const char delimiter = take(1)[0];
    std::string text;
    while (!rest_.starts_with(delimiter)) {
      if (rest_.size() < 2) refuse("the string is never closed");
      const char letter = take(1)[0];
      if (letter == '\\') {
        read_escape(text);
      } else {
        text += letter;
      }
    }
    take(1);
    add(Token::Kind::string, text);
  }

  void read_escape(std::string& text) {
    constexpr std::string_view kFrom = "nrtbfva\\'\"", kTo = "\n\r\t\b\f\v\a\\'\"";
    const char letter = take(1)[0];
    const size_t digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    if (kFrom.find(letter) != std::string::npos) {
      text += kTo[kFrom.find(letter)];
    } else if (digits > 0) {
      const std::string_view hex = take(digits);
      uint32_t code = 0;
      const char* end = std::from_chars(hex.begin(), hex.end(), code, 16).ptr;
      if (end - hex.begin() != static_cast<ptrdiff_t>(digits) || code > 0x10ffff || code >> 11 == 0x1b)
        refuse(fmt::format("the escape \\{} is not followed by a character's number", letter));
      append_utf8(code, text);
    } else if (letter >= '0' && letter <= '7') {
      char32_t code = letter - '0';
      for (int i = 1; i < 3 && peek(0) >= '0' && peek(0) <= '7'; ++i) code = 8 * code + (take(1)[0] - '0');
      append_utf8(code, text);
    } else if (letter == 'N') {
      refuse(fmt::format("the escape \\{} is not supported", letter));
    } else if (letter != '\n') {
      text += {'\\', letter};
    }
  }

  std::string_view rest_;
  std::string_view origin_;
  std::vector<Token> tokens_;
  int line_ = 1;
  bool is_at_line_start_ = true;
};

}  // namespace

std::vector<Token> split_into_tokens(std::string_view source, std::string_view origin) {
  std::string text = with_unix_line_ends(source);
  if (text.ends_with('\n')) text.pop_back();
  return Lexer(text, origin).run();
}

}  // namespace strata::data::jinja
