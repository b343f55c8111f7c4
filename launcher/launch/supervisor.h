#pragma once

// `strata launch`: runs `strata train` under mpirun until it finishes, stops, or cannot be helped by a
// restart.

#include <cstdint>
#include <string>
#include <vector>

#include "core/reporter.h"

namespace strata::launcher::launch {

struct Request {
  int64_t ranks = 1;
  std::string hostfile;  // empty: this host alone
  int64_t max_restarts = 10;
};

// Gives the exit status. Bad input is an InputError.
int supervise(const Request& request, const std::string& job_path, const std::vector<std::string>& overrides,
              Reporter& reporter);

}  // namespace strata::launcher::launch
