#pragma once

#include <vector>

#include "core/conformance/conformance.h"

namespace strata::conformance {

// The part of kernel_cases for compressed messages.
std::vector<Case> transport_cases(Depth depth);

}  // namespace strata::conformance
