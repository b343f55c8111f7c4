#pragma once

// Numbers, sizes, times and flags as users write them. Each parser gives nothing for any other text.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace strata::job {

std::optional<double> parse_real(std::string_view text);     // "3e-4"; always finite
std::optional<int64_t> parse_whole(std::string_view text);   // "1000", "1_000", "1e3"
std::optional<int64_t> parse_bytes(std::string_view text);   // "4GiB", "500 MB", "4096"
std::optional<double> parse_seconds(std::string_view text);  // "90s", "1.5h"; the unit is required
std::optional<bool> parse_flag(std::string_view text);       // true, yes, on; false, no, off; in any case

// Both keep every bit. A real always has a point, without which older YAML readers take 1e-05 for text.
std::string print_real(double value);
std::string print_bytes(int64_t bytes);

}  // namespace strata::job
