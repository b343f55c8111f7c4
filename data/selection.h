#pragma once

#include <cstdint>

#include "data/token_store.h"

namespace strata::data {

// One side of a dataset that is split for evaluation.
struct Split {
  double held_out = 0;  // the fraction
  bool takes_held_out = false;
};

// What a job makes of each document, before packing.
class Selection {
 public:
  enum class Fate : uint8_t { kept, truncated, dropped, other_side };

  struct Choice {
    Fate fate;
    DocumentExtent extent;  // what is left, which may have length 0. Truncation does not lower `targets`
  };

  Selection(const TokenCounts& counts, int64_t sequence_length, Split split, bool drops_long_rows);

  Choice choose(int64_t index, DocumentExtent document) const;

 private:
  int64_t documents_;
  int64_t sequence_length_;
  Split split_;
  bool drops_long_rows_;
  int64_t held_out_documents_ = 0;  // 0: each text gives its end instead
};

}  // namespace strata::data
