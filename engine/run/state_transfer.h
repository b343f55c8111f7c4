#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>

#include "checkpoint/reader.h"
#include "core/rank_group.h"
#include "engine/run/state_access.h"
#include "models/files/quantizer.h"
#include "planner/compiled_plan.h"

namespace strata::engine {

// Some elements of a whole parameter's master weights.
struct WeightRequest {
  std::string parameter;
  Range elements;
  // Without it only the first copy of the state answers, so over all ranks each element comes once.
  bool any_copy = false;
};

// Receives elements [first, first + values.size()) of a whole parameter.
using TakeValues = std::function<void(int64_t first, std::span<const float> values)>;

// Moves a rank's part of the state between its tiers and the outside, a piece at a time through the transfer
// buffer. Each call needs an idle stream, and leaves it idle.
class StateTransfer {
 public:
  // Keeps references to all three.
  StateTransfer(const Model& model, const planner::CompiledPlan& plan, const Memory& memory);

  // Sets the weights from `source` if there is one, the constants from the model, and everything else to
  // zero.
  void initialize(Stream& stream, const models::ReadParameter& source, models::Quantizer quantizer);

  // Sets the weights and the optimizer's state, in any tier and dtype, from a checkpoint that has them all.
  // Their padding is zero already. It reads only Placement::restored, so that the job reads each byte once.
  void restore(Stream& stream, checkpoint::Reader& reader);

  // All ranks, after that. Each gets the rest of its state from those that have read it.
  void spread(Stream& stream, RankGroup& world);

  // Passes on what this rank holds of the request. Training plans only, and nothing quantized.
  void read(Stream& stream, const WeightRequest& request, const TakeValues& take);

  // Passes on some elements of a persistent buffer, numbered as in its slab. A quantized group's words come
  // as they are.
  void scan(Stream& stream, BufferId id, Range elements, const TakeValues& take);

  // Forgets what `read` has cached. Call it before a program changes the state.
  void finish() { access_.finish(); }

 private:
  using Member = models::ParameterGroup::Member;

  void upload(Stream& stream, int group, const Member& member, const models::ReadParameter& source);
  void upload_record(Stream& stream, int group, const Member& member, models::Quantizer& quantizer);

  // Each member has some elements of the buffer, and gets the others'.
  void pass_around(Stream& stream, BufferId id, Range own, RankGroup& ring);

  // Copies what the buffer holds of `range`, whose fp32 values lie in the transfer buffer and are spoilt
  // unless the buffer is fp32 too.
  void copy_in(Stream& stream, BufferId id, Range range);

  // Puts the fp32 values of `range` in the transfer buffer.
  void copy_out(Stream& stream, BufferId id, Range range);

  const Model& model_;
  const models::BatchShape& shape_;
  const Program& program_;
  const Memory& memory_;
  StateAccess access_;
  RankPlan rank_plan_;
  Tensor transfer_;
  std::multimap<std::string, std::pair<int, const Member*>> members_;  // with their groups, by parameter name
};

}  // namespace strata::engine
