#pragma once

// Which of a layer's experts a rank has. Expert-parallel replicas divide them, and then a replica's
// tensor-parallel ranks, so every expert's matrices stay whole.

#include <vector>

#include "models/model.h"

namespace strata::models {

struct HeldExperts {
  HeldExperts(int64_t layer, const Model& model);

  Range places_of(int piece) const { return part_of(room, pieces, piece); }

  std::vector<int32_t> numbers;  // of the expert in each of the rank's first places
  int64_t room = 1;              // all its places. The others hold zeros, and get no token
  int64_t most_room = 1;         // of any rank of the stage
  std::vector<int64_t> rooms;    // for each replica, unless they are equal
  int pieces = 1;                // the same in every stage, so some may be empty
};

}  // namespace strata::models
