#pragma once

#include "launcher/report/run_record.h"

namespace strata::launcher::report {

// The text of report.html. The page has no script and fetches nothing.
std::string make_page(const RunRecord& run);

}  // namespace strata::launcher::report
