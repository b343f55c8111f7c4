#pragma once

#include <cstdint>
#include <string_view>

#include "job/setting.h"

namespace strata::job {

constexpr int64_t kMaxYamlBytes = 1 << 20;  // of the file, and of its values once aliases are expanded
constexpr int64_t kMaxYamlValues = 50'000;
constexpr int64_t kMaxYamlDepth = 32;

// Text in UTF-8 or in what its byte-order mark says, as UTF-8 without that mark.
std::string to_utf8(std::string_view bytes, std::string_view source);

// The one document in `bytes`, with "`source`:LINE" as each value's origin. Repeated keys are kept. Bad
// syntax, a second document and input past the limits are InputErrors.
Setting parse_yaml(std::string_view bytes, std::string_view source);

}  // namespace strata::job
