#pragma once

#include "core/reporter.h"

namespace strata {

// Reads what mpirun, srun and torchrun put in the environment. Being one of several ranks is an InputError,
// as each would train alone into the same folder. One rank that mpirun has tied to few cores gets a notice.
void require_single_rank(Reporter& reporter);

}  // namespace strata
