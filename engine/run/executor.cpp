#include "engine/run/executor.h"

#include <algorithm>

#include "core/error.h"

namespace strata {
namespace {

// Finds an action's buffers by role. A role that the action does not bind gives an empty view.
class Operands {
 public:
  Operands(const Memory& memory, const Program& program, const Action& action)
      : memory_(memory), program_(program), action_(action) {}

  // `index` tells apart the bindings of a unit's groups.
  Tensor get(Role role, DType dtype = DType::f32, size_t index = 0) const {
    const Binding* binding = find(role, index);
    return binding == nullptr ? Tensor() : memory_.view(program_, binding->buffer, dtype);
  }

  bool accumulates(Role role, size_t index = 0) const {
    const Binding* binding = find(role, index);
    return binding != nullptr && binding->access == Access::update;
  }

 private:
  const Binding* find(Role role, size_t index) const {
    for (const Binding& binding : action_.bindings) {
      if (binding.role == role && index-- == 0) return &binding;
    }
    return nullptr;
  }

  const Memory& memory_;
  const Program& program_;
  const Action& action_;
};

std::span<const Sequence> share_of(std::span<const Sequence> sequences, int micro_batch, size_t size) {
  const size_t first = std::min(micro_batch * size, sequences.size());
  return sequences.subspan(first, std::min(size, sequences.size() - first));
}

void report(const Operands& operands, Results& results) {
  if (const Tensor loss = operands.get(Role::loss); !loss.empty()) results.loss_sum = *loss.as<double>();
  if (const Tensor norm = operands.get(Role::square_norm); !norm.empty())
    results.square_norm = *norm.as<double>();
  const Tensor logits = operands.get(Role::logits);
  results.logits = {logits.as<float>(), static_cast<size_t>(logits.elements())};
}

}  // namespace

Executor::Executor(Device& device, const Model& model, const CompiledPlan& plan, const Memory& memory)
    : model_(model), plan_(plan), memory_(memory), layout_(plan.shape), counts_(plan.plan.micro_batches) {
  for (const Program& program : plan.programs) {
    auto& signals = signals_.emplace_back();
    for (const Action& action : program.actions) {
      signals.push_back(action.signals ? device.create_event(Timing::untimed) : nullptr);
      auto& queue = streams_[static_cast<int>(action.stream)];
      if (!queue && action.stream != StreamKind::host) queue = device.create_stream(action.stream);
    }
  }
  const Program& any = plan.programs.front();
  stream(StreamKind::compute)
      .set_scratch({memory.view(any, any.state.scratch, DType::f32).data,
                    static_cast<size_t>(plan.plan.scratch_bytes)});
}

Results Executor::run(ProgramKind kind, const Arguments& arguments) {
  const auto found = std::find_if(plan_.programs.begin(), plan_.programs.end(),
                                  [kind](const Program& program) { return program.kind == kind; });
  STRATA_CHECK(found != plan_.programs.end());
  STRATA_CHECK(static_cast<int64_t>(arguments.sequences.size()) <=
               plan_.plan.micro_batches * plan_.micro_batch);
  const auto& signals = signals_[found - plan_.programs.begin()];

  Results results;
  for (size_t index = 0; index < found->actions.size(); ++index) {
    const Action& action = found->actions[index];
    await(action);
    issue(*found, action, arguments, results);
    if (action.signals) stream(action.stream).record(*signals[index]);
  }
  return results;
}

Stream& Executor::idle_stream() {
  for (const auto& queue : streams_) {
    if (queue) queue->synchronize();
  }
  return stream(StreamKind::compute);
}

void Executor::await(const Action& action) {
  for (const ActionRef& wait : action.waits) {
    Event& event = *signals_[wait.program][wait.action];
    if (action.stream == StreamKind::host) {
      event.synchronize();
    } else {
      stream(action.stream).wait(event);
    }
  }
}

void Executor::issue(const Program& program, const Action& action, const Arguments& arguments,
                     Results& results) {
  const Operands operands(memory_, program, action);
  switch (action.kind) {
    case ActionKind::stage:
      counts_[action.micro_batch] =
          layout_.write(share_of(arguments.sequences, action.micro_batch, plan_.micro_batch),
                        operands.get(Role::host_batch).data);
      return;
    case ActionKind::load:
    case ActionKind::store: {
      const Tensor source = operands.get(Role::source);
      return stream(action.stream).copy(source.data, operands.get(Role::target).data, source.extent_bytes());
    }
    case ActionKind::forward:
    case ActionKind::forward_backward:
    case ActionKind::recompute:
      return model_.units[action.unit]->forward(bind_unit(program, action, arguments));
    case ActionKind::restore_cheap:
      return model_.units[action.unit]->restore_cheap(bind_unit(program, action, arguments));
    case ActionKind::backward_input:
      return model_.units[action.unit]->backward_input(bind_unit(program, action, arguments));
    case ActionKind::backward_weights:
      return model_.units[action.unit]->backward_weights(bind_unit(program, action, arguments));
    case ActionKind::measure:
      return stream(action.stream)
          .launch(ops::Sum{.x = operands.get(Role::gradient),
                           .squares = true,
                           .total = operands.get(Role::square_norm, DType::f64),
                           .accumulate = operands.accumulates(Role::square_norm)});
    case ActionKind::update:
      return stream(action.stream)
          .launch(ops::AdamW{.coefficients = arguments.update,
                             .decayed_elements = model_.groups[action.group].decayed_elements(),
                             .gradient = operands.get(Role::gradient),
                             .master = operands.get(Role::master),
                             .m = operands.get(Role::first_moment),
                             .v = operands.get(Role::second_moment),
                             .working = operands.get(Role::weights, plan_.shape.dtype)});
    case ActionKind::report:
      return report(operands, results);
  }
}

UnitContext Executor::bind_unit(const Program& program, const Action& action, const Arguments& arguments) {
  const Operands operands(memory_, program, action);
  const DType dtype = plan_.shape.dtype;
  UnitContext context = {.stream = &stream(action.stream), .shape = plan_.shape};
  context.batch = layout_.view(counts_[action.micro_batch], operands.get(Role::batch).data,
                               operands.get(Role::host_batch).data);
  context.constants = operands.get(Role::constants);

  const std::vector<int>& groups = plan_.plan.model.units[action.unit].groups;
  for (size_t i = 0; i < groups.size(); ++i) {
    context.groups.at(i) = {&model_.groups[groups[i]], operands.get(Role::weights, dtype, i),
                            operands.get(Role::gradient, DType::f32, i),
                            operands.accumulates(Role::gradient, i)};
  }
  context.regions = {operands.get(Role::kept).data, operands.get(Role::cheap).data,
                     operands.get(Role::pending).data, operands.get(Role::workspace).data};

  const auto hidden = [&](Role role) {
    std::byte* data = operands.get(role).data;
    return data == nullptr ? Tensor() : Tensor::matrix(data, dtype, context.batch.tokens(), model_.width);
  };
  context.input = hidden(Role::input);
  context.output = hidden(Role::output);
  context.d_output = hidden(Role::d_output);
  context.d_input = hidden(Role::d_input);

  context.loss = operands.get(Role::loss, DType::f64);
  context.accumulate_loss = operands.accumulates(Role::loss);
  context.loss_scale = arguments.loss_scale;
  context.last_logits = operands.get(Role::logits);
  return context;
}

}  // namespace strata
