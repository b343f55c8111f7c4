#pragma once

#include <string>

#include "job/key_types.h"

namespace strata::job {

std::string to_text(const RunPoint& point);

namespace key_types {

Format<RunPoint> run_point();

}  // namespace key_types
}  // namespace strata::job
