#pragma once

#include <string>
#include <vector>

#include "core/reporter.h"

namespace strata::engine {

struct Finding {
  std::string topic;
  std::string text;
  bool ok = true;
};

// Checks this machine: its CPU, memory, I/O engines and GPU, and every kernel. Having no GPU is no fault.
std::vector<Finding> diagnose(Reporter& reporter);

}  // namespace strata::engine
