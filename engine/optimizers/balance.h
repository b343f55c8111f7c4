#pragma once

#include "engine/optimizers/optimizer.h"
#include "models/parameter_group.h"

namespace strata::engine {

// As Optimizer::update, for a group that counts tokens: the experts' frequencies become those of the step,
// and a router's bias moves towards even loads.
inline void update_balance(const models::ParameterGroup& group, const Update& update,
                           const UpdateOperands& operands, const std::function<void(const Op&)>& launch) {
  for (const models::ParameterGroup::Member& member : group.members()) {
    const models::Parameter& parameter = member.piece.parameter;
    const Range part =
        overlap(group.extent_of(member).from(operands.first_element), {0, operands.master.columns});
    if (part.empty()) continue;
    const auto tokens = static_cast<double>(update.tokens);
    ops::Balance op = {.counts = operands.gradient.slice_columns(part),
                       .tokens = static_cast<float>(tokens),
                       .even_count = static_cast<float>(tokens * parameter.usage),
                       .rate = static_cast<float>(update.router_bias_rate)};
    (parameter.is_statistic ? op.frequencies : op.bias) = operands.master.slice_columns(part);
    launch(op);
  }
}

}  // namespace strata::engine
