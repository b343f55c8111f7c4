#include "engine/run/executor.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/random.h"
#include "engine/optimizers/balance.h"
#include "models/dry_run.h"

namespace strata::engine {
namespace {

// A GPU's copy engine finishes one copy before it turns to another stream's, so none is long.
void copy(Stream& stream, const Tensor& source, const Tensor& target) {
  constexpr int64_t kMostBytes = int64_t{8} << 20;
  for (int64_t done = 0; done < source.extent_bytes(); done += kMostBytes)
    stream.copy(source.data + done, target.data + done, std::min(kMostBytes, source.extent_bytes() - done));
}

void report(const Operands& operands, Results& results) {
  const auto terms_of = [&](Role role) {
    const Tensor terms = operands.get(role);
    return std::span<const double>(terms.as<double>(), terms.elements());
  };
  const std::span losses = terms_of(Role::loss);
  results.loss_sum = std::accumulate(losses.begin(), losses.end(), 0.0);
  results.square_norms = terms_of(Role::square_norm);
  results.loads = terms_of(Role::loads);
  const Tensor logits = operands.get(Role::logits);
  results.logits = {logits.as<float>(), static_cast<size_t>(logits.elements())};
}

}  // namespace

Executor::Executor(Device& device, const Model& model, const Optimizer& optimizer,
                   const planner::CompiledPlan& plan, const Memory& memory,
                   const ProcessGroups& process_groups, const HostOptions& host)
    : model_(model),
      optimizer_(optimizer),
      plan_(plan),
      memory_(memory),
      process_groups_(process_groups),
      vitals_(host.vitals),
      rank_plan_(plan.rank_plan()),
      layout_(plan.shape, model.longest_short_document),
      counts_(plan.plan.micro_batches),
      snapshots_(device, model, plan, memory),
      dispatcher_(device, plan.programs, model.share.overlaps, host.disturbance_seed) {
  for (const Program& program : plan.programs) {
    for (const Action& action : program.actions) {
      auto& channel = channels_[static_cast<int>(action.stream)];
      if (!channel && (action.kind == ActionKind::read || action.kind == ActionKind::write))
        channel = memory.open_channel();
      if (!host_kernels_ && action.stream == StreamKind::host_update)
        host_kernels_.emplace(host.threads, cpu::Bf16Products::widened);
    }
  }
  cache_offsets_ = {0};
  for (const UnitCost& unit : rank_plan_.model().units)
    cache_offsets_.push_back(cache_offsets_.back() + unit.cache_bytes);
  const Program& any = plan.programs.front();
  const std::span scratch(memory.view(any, any.state.scratch).data, plan.plan.scratch_bytes);
  const int64_t side_bytes =
      side_scratch_bytes(model, plan.shape, plan.plan.purpose == Purpose::train, device);
  stream(StreamKind::compute).set_scratch(scratch.subspan(side_bytes));
  if (!model.share.overlaps) return;
  stream(StreamKind::side_compute).set_scratch(scratch.first(side_bytes));
  side_.emplace(device, stream(StreamKind::compute), stream(StreamKind::side_compute));
}

Results Executor::run(ProgramKind kind, const Arguments& arguments) {
  const auto found = std::ranges::find(plan_.programs, kind, &Program::kind);
  STRATA_CHECK(found != plan_.programs.end());
  STRATA_CHECK(static_cast<int64_t>(arguments.sequences.size()) <=
               plan_.plan.micro_batches * plan_.micro_batch);

  cut(arguments.sequences, arguments.most_tokens);

  const bool uses_disk =
      arguments.snapshot || std::ranges::any_of(channels_, [](const auto& each) { return each != nullptr; });
  if (vitals_ != nullptr) vitals_->only_computes = !uses_disk;
  Results results;
  results.waits =
      dispatcher_.run(static_cast<int>(found - plan_.programs.begin()), [&](const Action& action) {
        if (vitals_ != nullptr) vitals_->advance(name_of(action.kind), action.unit);
        issue({memory_, *found, action}, arguments, results);
      });
  if (vitals_ != nullptr) vitals_->only_computes = false;
  return results;
}

void Executor::cut(std::span<const Sequence> sequences, int64_t most) {
  first_tokens_.assign(1, 0);
  for (const Sequence& sequence : sequences)
    first_tokens_.push_back(first_tokens_.back() + std::ssize(sequence.tokens));
  sequences_of_.clear();
  Range own;
  for (const int64_t count : cut_batch(plan_.plan.layout, std::ssize(sequences), plan_.plan.micro_batches)) {
    own = sequences_of_.emplace_back(Range{own.end(), count});
    most = std::max(most, first_tokens_[own.end()] - first_tokens_[own.first]);
  }
  most_tokens_ = rank_plan_.stage().expert > 1 ? layout_.padded_tokens(most) : 0;
}

Stream& Executor::idle_stream() {
  dispatcher_.synchronize();
  return stream(StreamKind::compute);
}

void Executor::issue(const Operands& operands, const Arguments& arguments, Results& results) {
  const Action& action = operands.action();
  const Tensor source = operands.get(Role::source), target = operands.get(Role::target);
  const auto launch = [&](const Op& op) { stream(action.stream).launch(op); };
  switch (action.kind) {
    case ActionKind::stage: {
      const Range share = sequences_of_[action.micro_batch];
      counts_[action.micro_batch] =
          layout_.write(arguments.sequences.subspan(share.first, share.count),
                        arguments.token_weights.subspan(
                            std::min<size_t>(first_tokens_[share.first], arguments.token_weights.size())),
                        operands.get(Role::host_batch).data, arguments.cached_tokens);
      return;
    }
    case ActionKind::load:
    case ActionKind::store:
      return copy(stream(action.stream), source, target);
    case ActionKind::read:
    case ActionKind::write:
      return reach_disk(operands);
    case ActionKind::convert:
      return launch(ops::Convert{.x = source, .y = target});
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
      return process_group_of(action).all_gather(source, target, stream(action.stream),
                                                 rank_plan_.placement(action.group).shards);
    case ActionKind::reduce_scatter:
      return process_group_of(action).reduce_scatter(source, target, stream(action.stream),
                                                     rank_plan_.placement(action.group).shards);
    case ActionKind::fence:
      return process_group_of(action).all_reduce(target, Reduction::max, stream(action.stream));
    case ActionKind::all_reduce:
      return process_group_of(action).all_reduce(target, Reduction::sum, stream(action.stream));
    case ActionKind::compressed_reduce_scatter:
      return process_groups_.compressed(action.process_group.value())
          .reduce_scatter(source, target, rank_plan_.placement(action.group).shards,
                          compressed_call(operands, arguments));
    case ActionKind::compressed_all_reduce:
      return process_groups_.compressed(action.process_group.value())
          .all_reduce(target, compressed_call(operands, arguments));
    case ActionKind::exchange:
      return exchange(operands);
    case ActionKind::measure:
      return launch(ops::Sum{.x = operands.get(Role::gradient),
                             .squares = true,
                             .total = operands.get(Role::square_norm),
                             .accumulate = operands.accumulates(Role::square_norm)});
    case ActionKind::update:
      return update(operands, arguments);
    case ActionKind::snapshot:
      return dispatcher_.post(action, [this, &action, writer = arguments.snapshot] {
        if (writer) snapshots_.take(action.bindings.at(0).buffer, *writer);
      });
    case ActionKind::report:
      return report(operands, results);
  }
}

void Executor::update(const Operands& operands, const Arguments& arguments) {
  const Action& action = operands.action();
  const Range part = operands.part_of(Role::master);
  bound_state_.clear();
  for (const Binding& binding : action.bindings) {
    if (binding.role == Role::optimizer) bound_state_.push_back(operands.get(binding));
  }
  const UpdateOperands bound = {.gradient = operands.get(Role::gradient),
                                .master = operands.get(Role::master),
                                .state = bound_state_,
                                .working = operands.get(Role::weights),
                                .decayed = decayed_[action.group],
                                .first_element = part.first,
                                .rounding_key = random_bits(arguments.rounding_key, action.group)};
  const auto queue = [&](const std::function<void(const Op&)>& launch) {
    const models::ParameterGroup& group = model_.groups[action.group];
    group.spec().counts_tokens ? update_balance(group, arguments.update, bound, launch)
                               : optimizer_.update(arguments.update, bound, launch);
  };
  if (is_device_queue(action.stream)) return queue([&](const Op& op) { stream(action.stream).launch(op); });
  std::vector<Op> kernels;
  queue([&](const Op& op) { kernels.push_back(op); });
  dispatcher_.post(action, [this, kernels = std::move(kernels)] {
    for (const Op& op : kernels) host_kernels_.value().run(op, {});
  });
}

void Executor::reach_disk(const Operands& operands) {
  const Action& action = operands.action();
  const bool reads = action.kind == ActionKind::read;
  const Binding& on_disk = *action.find(reads ? Role::source : Role::target);
  const offload::Extent extent =
      extent_of(operands.buffer_of(on_disk), operands.get(reads ? Role::target : Role::source).data);
  dispatcher_.post(action, [channel = channels_[static_cast<int>(action.stream)].get(), extent, reads] {
    reads ? channel->read({&extent, 1}) : channel->write({&extent, 1});
  });
}

void Executor::exchange(const Operands& operands) {
  std::vector<Send> sends;
  std::vector<Receive> receives;
  for (const Binding& binding : operands.action().bindings) {
    const Buffer& buffer = operands.buffer_of(binding);
    Range part = binding.part.value();
    if (buffer.role == Role::output || buffer.role == Role::d_output) {
      // A program is laid out for the most tokens. With fewer, each rank's run of them shrinks in proportion.
      const int64_t columns = rank_plan_.model().units[buffer.owner].output_columns;
      const auto scaled = [&](int64_t elements) {
        return elements / columns * counts_[buffer.micro_batch].tokens / plan_.shape.tokens * columns;
      };
      part = {buffer.origin + scaled(part.first - buffer.origin), scaled(part.count)};
    }
    if (binding.role == Role::source) {
      sends.push_back({memory_.view(buffer, part), binding.peer});
    } else {
      receives.push_back({memory_.view(buffer, part), binding.peer});
    }
  }
  process_group_of(operands.action()).exchange(sends, receives, stream(operands.action().stream));
}

// Nothing in the seed differs between a first step and a steady one, or with tiers and recomputation.
CompressedSum::Call Executor::compressed_call(const Operands& operands, const Arguments& arguments) {
  const Action& action = operands.action();
  uint64_t key = random_key(arguments.rounding_key, "transport");
  for (const int part : {rank_plan_.rank(), action.group, action.reduction}) key = random_bits(key, part);
  const Tensor staging = operands.get(Role::scratch);
  return {{staging.data, static_cast<size_t>(staging.extent_bytes())},
          static_cast<uint32_t>(key),
          stream(action.stream)};
}

models::UnitContext Executor::bind_unit(const Operands& operands, const Arguments& arguments) {
  const Action& action = operands.action();
  models::UnitContext context = {.stream = &stream(action.stream),
                                 .shape = plan_.shape,
                                 .share = model_.share,
                                 .tensor_group = &process_groups_[ProcessGroup::tensor],
                                 .side = side_ ? &*side_ : nullptr};
  // An evaluation scores the model as it is exported, so FP8 is for training steps only.
  if (operands.program().kind == ProgramKind::evaluate) context.shape.fp8_products = false;
  context.batch = layout_.view(counts_[action.micro_batch], operands.get(Role::batch).data,
                               operands.get(Role::host_batch).data);
  context.batch.most_tokens = most_tokens_;
  context.constants = operands.get(Role::constants);
  context.piece = action.piece;
  context.expert_group = &process_groups_[ProcessGroup::expert];
  context.expert_places = model_.expert_places_in(context.constants.data, plan_.shape.sequence_length);
  context.loads = operands.get(Role::loads);
  context.imbalance_weight = arguments.imbalance_weight;

  bound_groups_.clear();
  for (const int group : rank_plan_.model().units[action.unit].groups) {
    bound_groups_.push_back({&model_.groups[group], operands.get(Role::weights, group),
                             operands.get(Role::gradient, group),
                             operands.accumulates(Role::gradient, group)});
  }
  context.groups = bound_groups_;
  context.regions = {operands.get(Role::kept).data, operands.get(Role::cheap).data,
                     operands.get(Role::pending).data, operands.get(Role::workspace).data};

  const auto hidden = [&](Role role, int unit) {
    std::byte* data = operands.get(role).data;
    const int64_t tokens = model_.share.held_tokens(context.batch.tokens());
    if (data == nullptr) return Tensor();
    return Tensor::matrix(data, plan_.shape.dtype, tokens, rank_plan_.model().units[unit].output_columns);
  };
  context.input = hidden(Role::input, action.unit - 1);
  context.output = hidden(Role::output, action.unit);
  context.d_output = hidden(Role::d_output, action.unit);
  context.d_input = hidden(Role::d_input, action.unit - 1);

  if (const Tensor cache = operands.get(Role::cache); !cache.empty()) {
    context.cache = cache.data + cache_offsets_[action.unit];
    context.cached_tokens = arguments.cached_tokens;
  }

  context.loss = operands.get(Role::loss);
  context.accumulate_loss = operands.accumulates(Role::loss);
  context.z_loss = arguments.z_loss;
  context.last_logits = operands.get(Role::logits);
  return context;
}

}  // namespace strata::engine
