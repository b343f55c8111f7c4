#pragma once

#include <cstdint>

namespace strata::cpu {

// How bf16 matrices are multiplied. Sums are fp32 in every case.
enum class Bf16Products : uint8_t {
  widened,          // as fp32, on any processor
  paired,           // two terms at a time, with AVX-512 BF16
  onednn_if_large,  // for AMX. Small ones gain little and would bring in OpenMP's barriers, so are widened
  onednn,           // for tests: all that oneDNN accepts
};

// The fastest that this processor has.
Bf16Products best_bf16_products();

}  // namespace strata::cpu
