#include "engine/run/state_transfer.h"

#include <algorithm>

namespace strata {

StateTransfer::StateTransfer(const Model& model, const CompiledPlan& plan, const Memory& memory)
    : model_(model), shape_(plan.shape), program_(plan.programs.front()), memory_(memory) {
  for (int group = 0; group < plan.plan.group_count(); ++group) {
    for (const auto& member : model.groups[group].members()) {
      places_[member.parameter.name] = {group, model.groups[group].offset_of(member.slot)};
    }
  }
}

void StateTransfer::initialize(Stream& stream, const ReadParameter& source) const {
  for (size_t group = 0; group < model_.groups.size(); ++group) {
    const State::Group& state = program_.state.groups[group];
    for (const BufferId id : {state.master, state.first_moment, state.second_moment, state.gradient}) {
      if (id != kNoBuffer) stream.launch(ops::Zero{view(id)});
    }
    const bool one_copy = state.master == state.weights;
    const Tensor master = view(state.master, one_copy ? shape_.dtype : DType::f32);
    for (const auto& member : model_.groups[group].members()) {
      const Parameter& parameter = member.parameter;
      upload(stream, master.slice_columns(places_.at(parameter.name).offset, parameter.elements()),
             parameter.shape.back(),
             [&](int64_t first, std::span<float> values) { source(parameter, first, values); });
    }
    if (!one_copy) stream.launch(ops::Convert{.x = master, .y = view(state.weights, shape_.dtype)});
  }

  const std::vector<float> constants = model_.constants(shape_.sequence_length);
  upload(stream, view(program_.state.constants), 1, [&](int64_t first, std::span<float> values) {
    std::copy_n(constants.begin() + first, values.size(), values.begin());
  });
  stream.synchronize();
}

void StateTransfer::upload(Stream& stream, Tensor target, int64_t columns,
                           const std::function<void(int64_t, std::span<float>)>& source) const {
  const Tensor transfer = view(program_.state.transfer);
  const int64_t most = transfer.elements() / columns * columns;
  for (int64_t first = 0; first < target.elements(); first += most) {
    const Tensor piece = target.slice_columns(first, std::min(most, target.elements() - first));
    source(first, {transfer.as<float>(), static_cast<size_t>(piece.elements())});
    // In place: each narrower element lands on one that has been read.
    if (piece.dtype != DType::f32)
      encode_floats(transfer.as<float>(), piece.dtype, piece.elements(), transfer.data);
    stream.copy(transfer.data, piece.data, piece.extent_bytes());
    stream.synchronize();
  }
}

void StateTransfer::read(Stream& stream, BufferId State::Group::*part, const Parameter& parameter,
                         int64_t first, std::span<float> values) const {
  const Place place = places_.at(parameter.name);
  const auto count = static_cast<int64_t>(values.size());
  const Tensor source =
      view(program_.state.groups[place.group].*part).slice_columns(place.offset + first, count);
  const Tensor transfer = view(program_.state.transfer);
  for (int64_t done = 0; done < count; done += transfer.elements()) {
    const Tensor piece = source.slice_columns(done, std::min(transfer.elements(), count - done));
    stream.copy(piece.data, transfer.data, piece.extent_bytes());
    stream.synchronize();
    std::copy_n(transfer.as<float>(), piece.elements(), values.begin() + done);
  }
}

}  // namespace strata
