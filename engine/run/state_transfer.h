#pragma once

#include <map>
#include <span>
#include <string>

#include "engine/run/memory.h"
#include "engine/setup/make_plan.h"
#include "models/files/model_writer.h"

namespace strata {

// Moves a model's state between the device and the outside, a piece at a time through the transfer buffer.
// Each call needs an idle stream, and leaves it idle.
class StateTransfer {
 public:
  // Keeps references to all three.
  StateTransfer(const Model& model, const CompiledPlan& plan, const Memory& memory);

  // Sets the weights from `source`, the constants from the model, and everything else to zero.
  void initialize(Stream& stream, const ReadParameter& source) const;

  // Elements [first, first + values.size()) of a parameter's weights, gradient or moment. Training plans
  // only.
  void read(Stream& stream, BufferId State::Group::*part, const Parameter& parameter, int64_t first,
            std::span<float> values) const;

 private:
  struct Place {
    int group = 0;
    int64_t offset = 0;  // in elements
  };

  Tensor view(BufferId id, DType dtype = DType::f32) const { return memory_.view(program_, id, dtype); }

  // Fills the vector `target` from `source`, in pieces of whole rows of `columns` elements.
  void upload(Stream& stream, Tensor target, int64_t columns,
              const std::function<void(int64_t, std::span<float>)>& source) const;

  const Model& model_;
  const BatchShape& shape_;
  const Program& program_;
  const Memory& memory_;
  std::map<std::string, Place> places_;  // by parameter name
};

}  // namespace strata
