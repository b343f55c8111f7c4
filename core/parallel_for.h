#pragma once

#include <cstdint>
#include <functional>

namespace strata {

// Calls body(index) for each index below `count`, on up to `threads` threads, and then rethrows the first
// exception. The calling thread takes index 0. Fewer threads run if the system has no more to give.
void parallel_for(int64_t count, int threads, const std::function<void(int64_t)>& body);

}  // namespace strata
