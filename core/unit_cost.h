#pragma once

// All that plans and programs know of a model.

#include <cstdint>
#include <string>
#include <vector>

namespace strata {

// One unit at one micro-batch size.
struct UnitCost {
  std::string name;
  std::vector<int> groups;      // the parameter groups it binds, in order
  int64_t output_bytes = 0;     // and of the output's gradient
  int64_t kept_bytes = 0;       // from forward to backward, and costly to compute again
  int64_t cheap_bytes = 0;      // from forward to backward, and restored by selective recomputation
  int64_t pending_bytes = 0;    // from the input's gradient to the weights' gradients
  int64_t workspace_bytes = 0;  // within one call
  double flops_per_token = 0;   // forward; causal attention counts half
  bool fuses_backward = false;  // its forward pass goes on to both gradients
};

struct ModelCost {
  std::vector<UnitCost> units;          // each feeds the next, and the last gives the loss
  std::vector<int64_t> group_elements;  // padding included
  int64_t constant_bytes = 0;           // tables that are not trained, such as RoPE's
  int64_t logit_bytes = 0;              // one token's fp32 logits
};

}  // namespace strata
