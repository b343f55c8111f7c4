#pragma once

#ifdef __SSE__
#include <pmmintrin.h>
#endif

#include "core/cpu/workers.h"

namespace strata::cpu {

// Sets the calling thread's treatment of denormal numbers until the end of the scope.
class DenormalScope {
 public:
#ifdef __SSE__
  explicit DenormalScope(Denormals denormals) {
    constexpr unsigned kFlush = _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON;
    _mm_setcsr(denormals == Denormals::may_flush ? saved_ | kFlush : saved_ & ~kFlush);
  }
  ~DenormalScope() {
    _mm_setcsr(saved_);
  }

 private:
  unsigned saved_ = _mm_getcsr();
#else
  explicit DenormalScope(Denormals) {}
#endif
};

}  // namespace strata::cpu
