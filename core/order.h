#pragma once

#include <cstdint>

namespace strata {

// The order in which a stage takes micro-batches through its segments.
enum class Order : uint8_t {
  one_f_one_b,  // after a warm-up, one forward pass and then one backward pass
  interleaved,  // the same, over several segments for each stage
  zero_bubble,  // 1F1B whose weight gradients are put off, to fill the waits (ZB-H1)
  layer_major,  // a wave of micro-batches passes each segment before any goes on to the stage's next one
  round_robin,  // each segment in turn takes a wave on the next rank, from weights that all ranks share
};

}  // namespace strata
