#include "job/setting.h"

#include <algorithm>
#include <cctype>
#include <map>

#include "core/error.h"
#include "core/text.h"
#include "job/scalars.h"

namespace strata::job {
namespace {

Json scalar_to_json(const Setting& scalar) {
  if (scalar.is_quoted) return scalar.text;
  if (const auto flag = parse_flag(scalar.text)) return *flag;
  const auto whole = parse_whole(scalar.text);
  if (whole && scalar.text.find('.') == std::string::npos) return *whole;
  if (const auto real = parse_real(scalar.text)) return *real;
  return scalar.text;
}

// Whether every YAML reader takes `text` for that same text without quotes.
bool is_plain_word(std::string_view text) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '-' || letter == '/' || letter == '.';
  };
  if (text.empty() || (std::isalpha(static_cast<unsigned char>(text[0])) == 0 && text[0] != '/'))
    return false;
  const std::string word = to_lower(text);
  return std::all_of(text.begin(), text.end(), is_plain) && !parse_flag(text) && word != "null" &&
         word != "auto";
}

std::string text_to_yaml(std::string_view text) {
  if (is_plain_word(text)) return std::string(text);
  std::string yaml = "\"";
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (letter == '"' || letter == '\\') yaml += '\\';
    yaml += code < 0x20 || code == 0x7f ? fmt::format("\\x{:02x}", code) : std::string(1, letter);
  }
  return yaml + '"';
}

}  // namespace

Setting Setting::bare(std::string text) {
  return {.kind = Kind::scalar, .text = std::move(text)};
}

Setting Setting::quoted(std::string text) {
  return {.kind = Kind::scalar, .text = std::move(text), .is_quoted = true};
}

bool Setting::is_auto() const {
  return kind == Kind::scalar && to_lower(text) == "auto";
}

const Setting* Setting::find(std::string_view member) const {
  for (const Setting& item : items) {
    if (kind == Kind::map && item.name == member) return &item;
  }
  return nullptr;
}

std::span<const Setting> Setting::as_list() const {
  return kind == Kind::list ? std::span(items) : std::span(this, 1);
}

Json to_json(const Setting& setting) {
  if (setting.kind == Setting::Kind::null) return {};
  if (setting.kind == Setting::Kind::scalar) return scalar_to_json(setting);
  if (setting.kind == Setting::Kind::list) {
    Json::Array items;
    for (const Setting& item : setting.items) items.push_back(to_json(item));
    return items;
  }
  Json::Object members;
  std::map<std::string_view, std::string_view> origins;
  for (const Setting& item : setting.items) {
    const auto [first, is_new] = origins.emplace(item.name, item.origin);
    if (!is_new) {
      throw InputError("{}: {} is repeated; it was first set at {}. Keep one.", item.origin, quote(item.name),
                       first->second);
    }
    members.emplace_back(item.name, to_json(item));
  }
  return members;
}

Setting from_json(const Json& json) {
  if (const auto* value = json.boolean()) return Setting::bare(*value ? "true" : "false");
  if (const auto* value = json.integer()) return Setting::bare(std::to_string(*value));
  if (const auto* value = json.real()) return Setting::bare(print_real(*value));
  if (const auto* value = json.string()) return Setting::quoted(*value);
  Setting setting;
  if (const auto* items = json.array()) {
    setting.kind = Setting::Kind::list;
    for (const Json& item : *items) setting.items.push_back(from_json(item));
  } else if (const auto* members = json.object()) {
    setting.kind = Setting::Kind::map;
    for (const auto& [name, value] : *members) setting.items.emplace_back(from_json(value)).name = name;
  }
  return setting;
}

std::string to_flow_yaml(const Setting& setting) {
  if (setting.kind == Setting::Kind::null) return "null";
  if (setting.kind == Setting::Kind::scalar)
    return setting.is_quoted ? text_to_yaml(setting.text) : setting.text;
  const bool is_map = setting.kind == Setting::Kind::map;
  std::string yaml;
  for (const Setting& item : setting.items) {
    if (!yaml.empty()) yaml += ", ";
    if (is_map) yaml += text_to_yaml(item.name) + ": ";
    yaml += to_flow_yaml(item);
  }
  return is_map ? "{" + yaml + "}" : "[" + yaml + "]";
}

std::string describe(const Setting& setting) {
  if (setting.kind == Setting::Kind::null) return "empty";
  return quote(setting.kind == Setting::Kind::scalar ? setting.text : to_flow_yaml(setting));
}

}  // namespace strata::job
