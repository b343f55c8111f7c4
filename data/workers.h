#pragma once

#include <functional>

namespace strata {

// Runs work(0) on the calling thread beside work(1) ... work(count - 1) on others, waits for all, and
// rethrows the first exception. Fewer run if the system has no more threads to give, so they must share out
// the work as they go.
void run_workers(int count, const std::function<void(int)>& work);

}  // namespace strata
