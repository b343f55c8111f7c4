#include "models/parameter_group.h"

#include "core/error.h"

namespace strata {

Slot ParameterGroup::declare(const std::vector<Parameter>& stack, int64_t row_multiple) {
  constexpr int64_t kAlignmentElements = 128;  // 256 bytes of bf16, which cuBLAS likes best
  const bool matrix = stack.front().shape.size() == 2;
  int64_t& used = matrix ? decayed_elements_ : other_elements_;

  int64_t elements = 0;
  for (const Parameter& parameter : stack) {
    STRATA_CHECK(!matrix || parameter.shape.back() == stack.front().shape.back());
    const int64_t columns = parameter.shape.back();
    members_.push_back({parameter, {parameter.elements() / columns, columns, matrix, used + elements}});
    elements += parameter.elements();
  }

  const int64_t columns = matrix ? stack.front().shape.back() : elements;
  const Slot slot = {round_up(elements / columns, row_multiple), columns, matrix, used};
  used += round_up(slot.rows * slot.columns, kAlignmentElements);
  return slot;
}

}  // namespace strata
