#pragma once

// Pictures for the report, as SVG. Their colours are the page's classes c0 to c6.

#include <string>
#include <string_view>
#include <vector>

#include "launcher/report/run_record.h"

namespace strata::launcher::report {

// Any bytes as text, for an element or a quoted attribute.
std::string escape(std::string_view text);

// The names beside their colours, in order.
std::string draw_legend(const std::vector<std::string_view>& names);

// `marks` are drawn as dots. A curve with more points than pixels becomes their means, within a band from the
// least to the most.
std::string draw_curve(std::string_view title, const Curve& curve, const Curve& marks = {});

// Both come with their legends.
std::string draw_memory(const std::vector<TierUse>& tiers);
std::string draw_timeline(const Timeline& timeline);

}  // namespace strata::launcher::report
