#pragma once

// What a unit's calls ask of a device, in order. With UnitCost, it is all that the planner knows of a model.

#include <cstdint>
#include <vector>

namespace strata {

// The directions in which a stage's ranks differ.
enum class Axis : uint8_t { data, tensor, expert };

struct Axes {
  bool data = false, tensor = false;

  bool operator==(const Axes&) const = default;
};

// One kernel, or one collective.
struct Work {
  enum class Kind : uint8_t {
    product,
    attention,
    attention_backward,
    pass,  // over memory, with little arithmetic
    all_gather,
    reduce_scatter,
    all_reduce,
  };

  Kind kind = Kind::pass;
  double flops = 0;          // causal attention counts half
  double bytes = 0;          // read and written, each operand once; of a collective, its whole tensor
  double score_bytes = 0;    // of attention's full matrices, were they stored
  Axis axis = Axis::tensor;  // of a collective

  // Of a kernel on the side stream: which of the call's collectives it starts with. In backward_weights those
  // are the collectives of the backward_input that it runs beside.
  int beside = -1;

  bool is_fp8 = false;  // of a product

  bool is_collective() const { return kind >= Kind::all_gather; }
};

// One training micro-batch's calls. A unit that fuses its backward pass has everything in `forward`.
struct UnitWork {
  std::vector<Work> forward, recompute, restore_cheap, backward_input, backward_weights;

  // Of a unit with several UnitCost::pieces: the calls for each, which follow each other in the lists above.
  std::vector<UnitWork> pieces;
};

}  // namespace strata
