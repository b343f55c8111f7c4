#include "core/error.h"

#include <cstdio>
#include <cstdlib>

namespace strata {

void fail_check(const char* condition, const char* file, int line) {
  fmt::print(stderr, "strata: internal error at {}:{}: {} does not hold. Please report this.\n", file, line,
             condition);
  std::abort();
}

}  // namespace strata
