#pragma once

// Content that is a list of parts, and the images and sounds that Strata does not train on.

#include <cstdint>
#include <string>
#include <string_view>

#include "core/json.h"

namespace strata::data {

enum class MediaName : uint8_t {
  none,
  link,  // such as image_url, which beside a plain text is usually a note about its source
  media  // such as images or pixel_values
};

// `plain` is the name of a field, or the type of a part, as plain_name gives it.
MediaName media_name(std::string_view plain);

// False for what tables write in a row that has none, such as "", "[]", [null] or 0.
bool holds_media(const Json& value);

// Refuses a message that has images, audio or video, in a field or among the parts of its content.
void refuse_media_in(const Json& message);

// The text of the parts, joined. If some are thinking, it is instead a list of {"type": "text", "text": ...}
// and
// {"type": "thinking", "thinking": ...}, which TemplateFit joins. Any other part is refused.
Json read_parts(const Json::Array& parts);

}  // namespace strata::data
