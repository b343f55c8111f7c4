#pragma once

#include "job/key_types.h"

namespace strata::job {

// With the rank and alpha that `auto` stands for, unless `from` names an adapter, which decides them.
Job::Lora with_defaults(Job::Lora lora);

}  // namespace strata::job
