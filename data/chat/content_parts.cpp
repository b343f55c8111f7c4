#include "data/chat/content_parts.h"

#include <algorithm>

#include "core/error.h"
#include "core/json_fields.h"
#include "core/text.h"
#include "data/chat/conversation_rows.h"
#include "data/text.h"

namespace strata::data {
namespace {

[[noreturn]] void refuse_part(const Json& part) {
  throw InputError("the part {} is not text, and Strata trains on text alone. Remove it, or the row.",
                   quote(part.dump()));
}

// The name of the first field that holds media, or "".
std::string_view media_field(const Json& item) {
  if (item.object() == nullptr) return "";
  for (const auto& [name, value] : *item.object()) {
    if (media_name(plain_name(name)) != MediaName::none && holds_media(value)) return name;
  }
  return "";
}

const std::string& text_of_part(const Json& part) {
  const Json* text = part.string() != nullptr ? &part : part.find("text");
  const Json* type = part.find("type");
  if (text == nullptr || !media_field(part).empty() ||
      (type != nullptr && !type->is_null() &&
       !is_among("text input_text output_text", as_text(*type, "type"))))
    refuse_part(part);
  return as_text(*text, "text");
}

// Mistral's API gives the thinking as parts in turn.
std::string thinking_of_part(const Json& part) {
  const Json& thinking = member_at(part, "thinking");
  if (const bool* closed = member_at(part, "closed").boolean(); closed != nullptr && !*closed)
    throw InputError("the thinking {} is not closed. Complete it, or remove the row.",
                     quote(thinking.dump()));
  if (thinking.array() == nullptr) return as_text(thinking, "thinking");
  std::string text;
  for (const Json& inner : *thinking.array()) text += text_of_part(inner);
  return text;
}

}  // namespace

MediaName media_name(std::string_view plain) {
  if (is_among("pixelvalues pixelvaluesvideos inputfeatures", plain)) return MediaName::media;
  if (plain.starts_with("input")) plain.remove_prefix(std::string_view("input").size());
  if (plain.ends_with('s')) plain.remove_suffix(1);
  for (const std::string_view kind : {"image", "audio", "video"}) {
    if (plain == kind) return MediaName::media;
    if (plain.starts_with(kind) && is_among("url path file", plain.substr(kind.size())))
      return MediaName::link;
  }
  return MediaName::none;
}

bool holds_media(const Json& value) {
  if (value.string() != nullptr) return !value.string()->empty() && *value.string() != "[]";
  if (value.object() != nullptr)
    return std::ranges::any_of(*value.object(),
                               [](const auto& member) { return holds_media(member.second); });
  return value.array() != nullptr && std::ranges::any_of(*value.array(), [](const Json& item) {
           return item.integer() != nullptr || item.real() != nullptr || holds_media(item);
         });
}

void refuse_media_in(const Json& message) {
  if (const std::string_view name = media_field(message); !name.empty())
    throw InputError("the message has {}, and Strata trains on text alone. Remove it, or the row.",
                     quote(name));
  // A tool's result may be any data, such as a list of products that name their pictures.
  for (const Json& part : items_at(message, "content")) {
    if (media_name(plain_name(text_at(part, "type"))) != MediaName::none ||
        (!media_field(part).empty() && part.object()->size() == 1))
      refuse_part(part);
  }
}

Json read_parts(const Json::Array& parts) {
  const auto is_thinking = [](const Json& part) { return text_at(part, "type") == "thinking"; };
  if (std::ranges::none_of(parts, is_thinking)) {
    std::string text;
    for (const Json& part : parts) text += text_of_part(part);
    return text;
  }
  Json::Array plain;
  for (const Json& part : parts) {
    const char* type = is_thinking(part) ? "thinking" : "text";
    plain.emplace_back(Json::Object{{"type", type},
                                    {type, is_thinking(part) ? thinking_of_part(part) : text_of_part(part)}});
  }
  return plain;
}

}  // namespace strata::data
