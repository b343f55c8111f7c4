#include "data/jinja/printing.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "data/jinja/strings.h"
#include "data/tokenizer/unicode.h"

namespace strata::data::jinja {
namespace {

std::string print_real(double value) {
  const std::string text = fmt::format("{}", value);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

// `letters` are those that have a short escape.
bool append_short_escape(char32_t code, std::string_view letters, std::string& out) {
  constexpr std::string_view kFrom = "\n\r\t\b\f\\\"'", kTo = "nrtbf\\\"'";
  if (code >= 0x80 || letters.find(static_cast<char>(code)) == std::string_view::npos) return false;
  out += {'\\', kTo[kFrom.find(static_cast<char>(code))]};
  return true;
}

void append_python_string(std::string_view text, std::string& out) {
  const bool is_double =
      text.find('\'') != std::string_view::npos && text.find('"') == std::string_view::npos;
  out += is_double ? '"' : '\'';
  for (size_t at = 0; at < text.size(); at += character_at(text, at).bytes) {
    const uint32_t code = character_at(text, at).code;
    if (append_short_escape(code, is_double ? "\n\r\t\\" : "\n\r\t\\'", out)) continue;
    if (is_printable(code)) {
      append_utf8(code, out);
    } else {
      out += code < 0x100     ? fmt::format("\\x{:02x}", code)
             : code < 0x10000 ? fmt::format("\\u{:04x}", code)
                              : fmt::format("\\U{:08x}", code);
    }
  }
  out += is_double ? '"' : '\'';
}

void append_python(const Value& value, std::string& out) {
  if (const auto* text = value.string()) return append_python_string(*text, out);
  const char* gap = "";
  if (const Items* items = value.items(); items != nullptr && items->kind != Value::Sequence::generator) {
    const bool is_tuple = items->kind != Value::Sequence::list;
    out += is_tuple ? '(' : '[';
    for (const Value& item : items->list) append_python(item, out += std::exchange(gap, ", "));
    out += !is_tuple ? "]" : items->list.size() == 1 ? ",)" : ")";
  } else if (const Dict* dict = value.dict()) {
    out += '{';
    for (const auto& [key, member] : dict->members) {
      append_python(key, out += std::exchange(gap, ", "));
      append_python(member, out += ": ");
    }
    out += '}';
  } else if (const bool* flag = value.boolean()) {
    out += *flag ? "True" : "False";
  } else if (value.number()) {
    out += value.integer() ? std::to_string(*value.integer()) : print_real(*value.real());
  } else if (value.is_none() || value.is_undefined()) {
    out += value.is_none() ? "None" : "Undefined";
  } else {
    throw InputError("{} cannot be written as text.", value.items() ? "a generator" : value.describe());
  }
}

class JsonWriter {
 public:
  JsonWriter(const JsonStyle& style, Budget& budget) : style_(style), budget_(budget) {}

  void write(const Value& value, int level) {
    if (const auto* text = value.string()) return write_string(*text);
    if (const Dict* dict = value.dict()) return write_object(dict->members, level);
    if (const Items* items = value.items()) {
      out += '[';
      for (const Value& item : items->list) {
        start_item(&item == items->list.data(), level + 1);
        write(item, level + 1);
      }
      if (!items->list.empty()) start_item(true, level);
      out += ']';
    } else if (const bool* flag = value.boolean()) {
      out += *flag ? "true" : "false";
    } else if (value.is_none()) {
      out += "null";
    } else if (value.number() && std::isfinite(*value.number())) {
      append_python(value, out);
    } else {
      throw InputError("{} cannot be written as JSON.", value.describe());
    }
  }

  std::string out;

 private:
  void start_item(bool is_first, int level) {
    budget_.spend_bytes(static_cast<double>(style_.comma.size() + style_.colon.size() +
                                            (style_.indent ? style_.indent->size() * level : 0)));
    if (!is_first) out += style_.comma;
    if (!style_.indent) return;
    out += '\n';
    for (int i = 0; i < level; ++i) out += *style_.indent;
  }

  void write_object(Members members, int level) {
    if (style_.sorts_keys) {
      std::ranges::stable_sort(
          members, [&](const auto& a, const auto& b) { return is_less(a.first, b.first, budget_); });
    }
    out += '{';
    for (const auto& member : members) {
      start_item(&member == members.data(), level + 1);
      const Value& key = member.first;
      if (key.depth() > 0) throw InputError("{} cannot be a key in JSON.", key.describe());
      write_string(key.string() != nullptr ? *key.string() : to_json_text(key, {}, budget_));
      out += style_.colon;
      write(member.second, level + 1);
    }
    if (!members.empty()) start_item(true, level);
    out += '}';
  }

  void write_string(std::string_view text) {
    out += '"';
    for (size_t at = 0; at < text.size(); at += character_at(text, at).bytes) {
      const uint32_t code = character_at(text, at).code;
      if (append_short_escape(code, "\n\r\t\b\f\\\"", out)) continue;
      if (code >= ' ' && (code < 0x7f || !style_.is_ascii)) {
        append_utf8(code, out);
      } else if (code < 0x10000) {
        out += fmt::format("\\u{:04x}", code);
      } else {
        out += fmt::format("\\u{:04x}\\u{:04x}", 0xd7c0 + (code >> 10), 0xdc00 + (code & 0x3ff));
      }
    }
    out += '"';
  }

  const JsonStyle& style_;
  Budget& budget_;
};

}  // namespace

std::string to_text(const Value& value, Budget& budget) {
  budget.spend_bytes(static_cast<double>(value.bytes()));
  if (const auto* text = value.string()) return *text;
  std::string text;
  if (!value.is_undefined()) append_python(value, text);
  budget.spend(std::ssize(text) / 2);
  return text;
}

std::string to_repr(const Value& value, Budget& budget) {
  budget.spend(value.bytes());
  std::string text;
  append_python(value, text);
  return text;
}

std::string to_json_text(const Value& value, const JsonStyle& style, Budget& budget) {
  budget.spend(value.bytes());
  JsonWriter writer(style, budget);
  writer.write(value, 0);
  return std::move(writer.out);
}

}  // namespace strata::data::jinja
