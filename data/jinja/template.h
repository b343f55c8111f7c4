#pragma once

// The part of Jinja that chat templates use, set up as `transformers` sets it up. docs/templates.md lists it.

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "data/jinja/output.h"
#include "data/jinja/syntax.h"

namespace strata::data::jinja {

// Both parsing and rendering take bounded time and memory, and throw an InputError with the template's line.
class Template {
 public:
  static constexpr int64_t kMaxBytes = int64_t{1} << 20;

  Template(std::string_view source, std::string origin);

  // `today` is what strftime_now formats. Safe from several threads at once.
  Rendering render(const Members& variables, std::chrono::year_month_day today) const;

 private:
  std::string origin_;
  Syntax syntax_;
};

}  // namespace strata::data::jinja
