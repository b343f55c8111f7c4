// Any text is refused, or is a point in a run that reads the same once it has been written.

#include <cmath>

#include "core/error.h"
#include "job/run_point.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto parse = [](const std::string& text) {
    return strata::job::key_types::run_point().parse(strata::job::Setting::bare(text), {});
  };
  const std::optional<strata::job::RunPoint> point = parse({reinterpret_cast<const char*>(data), size});
  if (!point) return 0;
  STRATA_CHECK(std::isfinite(point->amount) && point->amount >= 0);
  const std::optional<strata::job::RunPoint> again = parse(strata::job::to_text(*point));
  STRATA_CHECK(again && again->amount == point->amount && again->unit == point->unit);
  return 0;
}
