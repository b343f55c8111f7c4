#pragma once

// The figures of a cluster file, each with its unit. A parser gives nothing for any other text.

#include <optional>
#include <string>
#include <string_view>

namespace strata::planner {

// "25GB/s", "1600Gbit/s", "10 Gbps". Only the case tells "GB/s" from "Gb/s", so "gb/s" is neither.
std::optional<double> parse_byte_rate(std::string_view text);
std::optional<double> parse_flop_rate(std::string_view text);  // "165TFLOP/s", "400 GFLOPS"
std::optional<double> parse_latency(std::string_view text);    // "5us", "0.2ms"

// To four digits.
std::string print_byte_rate(double rate);
std::string print_flop_rate(double rate);
std::string print_latency(double seconds);

}  // namespace strata::planner
