#include "engine/run/executor.h"

#include <algorithm>

#include "core/error.h"

namespace strata {
namespace {

// The longer shares come first, where replicas are dealt one each.
std::span<const Sequence> share_of(std::span<const Sequence> sequences, size_t micro_batch,
                                   size_t micro_batches) {
  const size_t size = sequences.size() / micro_batches, longer = sequences.size() % micro_batches;
  return sequences.subspan(micro_batch * size + std::min(micro_batch, longer),
                           size + (micro_batch < longer ? 1 : 0));
}

void report(const Operands& operands, Results& results) {
  if (const Tensor loss = operands.get(Role::loss); !loss.empty()) results.loss_sum = *loss.as<double>();
  if (const Tensor norm = operands.get(Role::square_norm); !norm.empty())
    results.square_norm = *norm.as<double>();
  const Tensor logits = operands.get(Role::logits);
  results.logits = {logits.as<float>(), static_cast<size_t>(logits.elements())};
}

}  // namespace

Executor::Executor(Device& device, const Model& model, const CompiledPlan& plan, const Memory& memory,
                   const Teams& teams)
    : model_(model),
      plan_(plan),
      memory_(memory),
      teams_(teams),
      seat_(plan.seat()),
      layout_(plan.shape),
      counts_(plan.plan.micro_batches) {
  for (const Program& program : plan.programs) {
    auto& signals = signals_.emplace_back();
    for (const Action& action : program.actions) {
      signals.push_back(action.signals ? device.create_event(Timing::untimed) : nullptr);
      auto& queue = streams_[static_cast<int>(action.stream)];
      if (!queue && action.stream != StreamKind::host) queue = device.create_stream(action.stream);
    }
  }
  auto& compute = streams_[static_cast<int>(StreamKind::compute)];
  if (!compute) compute = device.create_stream(StreamKind::compute);
  const Program& any = plan.programs.front();
  stream(StreamKind::compute)
      .set_scratch({memory.view(any, any.state.scratch).data, static_cast<size_t>(plan.plan.scratch_bytes)});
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
    const bool watched = watcher_ != nullptr && action.stream != StreamKind::host;
    if (watched) watcher_->starts(action, stream(action.stream));
    issue({memory_, *found, action}, arguments, results);
    if (watched) watcher_->ends(action, stream(action.stream));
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

void Executor::issue(const Operands& operands, const Arguments& arguments, Results& results) {
  const Action& action = operands.action();
  const Tensor source = operands.get(Role::source), target = operands.get(Role::target);
  const auto launch = [&](const Op& op) { stream(action.stream).launch(op); };
  switch (action.kind) {
    case ActionKind::stage:
      counts_[action.micro_batch] =
          layout_.write(share_of(arguments.sequences, action.micro_batch, counts_.size()),
                        operands.get(Role::host_batch).data);
      return;
    case ActionKind::load:
    case ActionKind::store:
      return stream(action.stream).copy(source.data, target.data, source.extent_bytes());
    case ActionKind::forward:
    case ActionKind::forward_backward:
    case ActionKind::recompute:
      return model_.units[action.unit]->forward(bind_unit(operands, arguments));
    case ActionKind::restore_cheap:
      return model_.units[action.unit]->restore_cheap(bind_unit(operands, arguments));
    case ActionKind::backward_input:
      return model_.units[action.unit]->backward_input(bind_unit(operands, arguments));
    case ActionKind::backward_weights:
      return model_.units[action.unit]->backward_weights(bind_unit(operands, arguments));
    case ActionKind::clear:
      return launch(ops::Zero{target});
    case ActionKind::clear_gaps:
      for (const Range gap : model_.groups[action.group].gaps(target.elements()))
        launch(ops::Zero{target.slice_columns(gap.first, gap.count)});
      return;
    case ActionKind::add:
      return launch(ops::Add{.x = source, .y = target});
    case ActionKind::gather:
      return team_of(action).all_gather(source, target, stream(action.stream),
                                        seat_.placement(action.group).shards);
    case ActionKind::reduce_scatter:
      return team_of(action).reduce_scatter(source, target, stream(action.stream),
                                            seat_.placement(action.group).shards);
    case ActionKind::all_reduce:
      return team_of(action).all_reduce(target, Reduction::sum, stream(action.stream));
    case ActionKind::exchange:
      return exchange(operands);
    case ActionKind::measure:
      return launch(ops::Sum{.x = operands.get(Role::gradient),
                             .squares = true,
                             .total = operands.get(Role::square_norm),
                             .accumulate = operands.accumulates(Role::square_norm)});
    case ActionKind::update:
      return launch(
          ops::AdamW{.coefficients = arguments.update,
                     .decayed_elements = overlap(seat_.placement(action.group).shard,
                                                 {0, model_.groups[action.group].decayed_elements()})
                                             .count,
                     .gradient = operands.get(Role::gradient),
                     .master = operands.get(Role::master),
                     .m = operands.get(Role::first_moment),
                     .v = operands.get(Role::second_moment),
                     .working = operands.get(Role::weights)});
    case ActionKind::report:
      return report(operands, results);
  }
}

void Executor::exchange(const Operands& operands) {
  std::vector<Send> sends;
  std::vector<Receive> receives;
  for (const Binding& binding : operands.action().bindings) {
    const Buffer& buffer = operands.buffer_of(binding);
    Range part = binding.part.value();
    if (buffer.micro_batch >= 0) {
      // A program is laid out for the most tokens. With fewer, each rank's run of them shrinks in proportion.
      const auto scaled = [&](int64_t elements) {
        return elements / model_.width * counts_[buffer.micro_batch].tokens / plan_.shape.tokens *
               model_.width;
      };
      part = {buffer.origin + scaled(part.first - buffer.origin), scaled(part.count)};
    }
    if (binding.role == Role::source) {
      sends.push_back({memory_.view(buffer, part), binding.peer});
    } else {
      receives.push_back({memory_.view(buffer, part), binding.peer});
    }
  }
  team_of(operands.action()).exchange(sends, receives, stream(operands.action().stream));
}

UnitContext Executor::bind_unit(const Operands& operands, const Arguments& arguments) {
  const Action& action = operands.action();
  UnitContext context = {.stream = &stream(action.stream),
                         .shape = plan_.shape,
                         .share = model_.share,
                         .tensor_group = &teams_[Team::tensor]};
  context.batch = layout_.view(counts_[action.micro_batch], operands.get(Role::batch).data,
                               operands.get(Role::host_batch).data);
  context.constants = operands.get(Role::constants);

  const std::vector<int>& groups = seat_.model().units[action.unit].groups;
  for (size_t i = 0; i < groups.size(); ++i) {
    context.groups.at(i) = {&model_.groups[groups[i]], operands.get(Role::weights, groups[i]),
                            operands.get(Role::gradient, groups[i]),
                            operands.accumulates(Role::gradient, groups[i])};
  }
  context.regions = {operands.get(Role::kept).data, operands.get(Role::cheap).data,
                     operands.get(Role::pending).data, operands.get(Role::workspace).data};

  const auto hidden = [&](Role role) {
    std::byte* data = operands.get(role).data;
    const int64_t tokens = model_.share.held_tokens(context.batch.tokens());
    return data == nullptr ? Tensor() : Tensor::matrix(data, plan_.shape.dtype, tokens, model_.width);
  };
  context.input = hidden(Role::input);
  context.output = hidden(Role::output);
  context.d_output = hidden(Role::d_output);
  context.d_input = hidden(Role::d_input);

  context.loss = operands.get(Role::loss);
  context.accumulate_loss = operands.accumulates(Role::loss);
  context.loss_scale = arguments.loss_scale;
  context.last_logits = operands.get(Role::logits);
  return context;
}

}  // namespace strata
