#pragma once

#include <cstdint>
#include <vector>

namespace strata {

// At most sequence_length tokens, from one or more documents that must not see each other. Never padded.
struct Sequence {
  std::vector<int32_t> tokens;
  std::vector<int32_t> targets;  // what each token should predict, or -100
  std::vector<int32_t> lengths;  // of each document, or piece of one; they add up to tokens.size()
};

}  // namespace strata
