#pragma once

#include <vector>

#include "core/conformance/conformance.h"

namespace strata::conformance {

// The part of kernel_cases whose products have a quantized weight.
std::vector<Case> quantized_cases(Depth depth);

}  // namespace strata::conformance
