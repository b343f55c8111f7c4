#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace strata::launcher {

// Text that cannot command a terminal: control characters other than newline and tab, bidirectional overrides
// and bytes that are not UTF-8 are shown as escapes such as \x1b.
std::string neutralize(std::string_view text);

// The same on one line: newline and tab become \n and \t.
std::string neutralize_line(std::string_view text);

// As much of the start of neutral text as fits in `columns`.
std::string_view fit_columns(std::string_view text, int64_t columns);

// `pattern` is strftime's. Empty for a time that has no date.
std::string format_utc(int64_t unix_seconds, const char* pattern);

}  // namespace strata::launcher
