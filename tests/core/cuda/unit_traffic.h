#pragma once

// Counts what a model's units launch on the emulated GPU, and the bytes that they move.

#include <cstdint>
#include <string>
#include <vector>

#include "models/model.h"
#include "tests/namespaces.h"

namespace strata {

// All launches of one kernel for one kind of op. Products, copies and fills count as kernels.
struct KernelTraffic {
  std::string op;  // as name_of gives it; a pair is "first + second"
  std::string kernel;
  int64_t launches = 0;
  int64_t read_bytes = 0;
  int64_t written_bytes = 0;
};

// In the order of their first launches.
using PassTraffic = std::vector<KernelTraffic>;

struct StepTraffic {
  PassTraffic embedding;  // both ways
  PassTraffic block_forward, block_backward;
  PassTraffic head;  // both ways

  // The gradient's norm and AdamW, with fp32 state: of the block's groups, and of all others.
  PassTraffic block_update, other_update;
};

// A step of one micro-batch, in documents of shape.sequence_length, with nothing recomputed. The model has
// one block. Resets the emulator.
StepTraffic count_step(const Model& model, const BatchShape& shape);

}  // namespace strata
