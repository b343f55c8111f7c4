#pragma once

#include <cstdint>

#include "core/range.h"

namespace strata::models {

// One rank's place in a tensor-parallel group. The default is the whole model.
struct TensorShare {
  int index = 0;
  int degree = 1;
  bool splits_sequence = false;  // between sublayers it holds only its own run of the tokens
  bool overlaps = false;         // it has a SideStream, which computes during collectives

  Range of(int64_t total) const { return part_of(total, degree, index); }

  // Every rank has room for the longest part, so that all have the same shapes.
  int64_t room_for(int64_t total) const { return part_of(total, degree, 0).count; }

  int64_t held_tokens(int64_t tokens) const { return splits_sequence ? tokens / degree : tokens; }
};

}  // namespace strata::models
