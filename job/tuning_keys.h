#pragma once

#include "job/key_types.h"

namespace strata::job {

// With the rank and alpha that `auto` stands for, unless `from` names an adapter, which decides them.
Job::Lora with_defaults(Job::Lora lora);

namespace key_types {

Format<std::vector<std::string>> name_patterns();
KeyType lora();

}  // namespace key_types
}  // namespace strata::job
