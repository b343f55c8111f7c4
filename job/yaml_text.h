#pragma once

#include <string>
#include <string_view>

namespace strata::job {

// Text in UTF-8 or in what its byte-order mark says, as UTF-8 without that mark.
std::string to_utf8(std::string_view bytes, std::string_view source);

// The bytes of a YAML file, as any editor saves them, turned into UTF-8 with \n line ends and no byte-order
// mark. What a parser would misread, such as a tab in the indentation, is an InputError with `source` and the
// line.
std::string to_yaml_text(std::string_view bytes, std::string_view source);

}  // namespace strata::job
