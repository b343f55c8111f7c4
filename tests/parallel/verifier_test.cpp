#include <algorithm>

#include "parallel/passes/passes.h"
#include "parallel/verifier/verify.h"
#include "tests/parallel/plans.h"
#include "tests/support.h"

namespace strata {
namespace {

// The steady step of one rank, to plant a fault in.
struct Victim {
  Program& program;
  Plan& plan;

  std::vector<Action>::iterator find(ActionKind kind, int skipped = 0) const {
    const auto found =
        std::find_if(program.actions.begin(), program.actions.end(),
                     [&](const Action& action) { return action.kind == kind && skipped-- == 0; });
    STRATA_CHECK(found != program.actions.end());
    return found;
  }
  Binding& binding(ActionKind kind, Role role, int skipped = 0) const {
    std::vector<Binding>& bindings = find(kind, skipped)->bindings;
    return bindings.at(find(kind, skipped)->find(role) - bindings.data());
  }
  void drop(ActionKind kind, int skipped = 0) const { program.actions.erase(find(kind, skipped)); }
  void repeat(ActionKind kind, int skipped = 0) const {
    program.actions.insert(find(kind, skipped), Action(*find(kind, skipped)));
  }
};

struct Fault {
  const char* message;
  std::function<void(const Victim&)> plant;
};

// What is laid out again after a fault, so that nothing else is wrong.
enum class Redo { nothing, waits, buffers_and_waits };

// Each fault goes into rank 0 of a copy of the plan.
void expect_all_rejected(const Plan& sound, Redo redo, const std::vector<Fault>& faults) {
  for (const Fault& fault : faults) {
    Plan plan = sound;
    AllPrograms programs = compile_all(plan);
    Program& steady = programs[0].at(1);
    fault.plant({steady, plan});
    if (redo == Redo::buffers_and_waits) {
      steady = assign_buffers(steady, {plan, 0});
      for (Buffer& buffer : steady.buffers)
        buffer.offset = std::max<int64_t>(buffer.offset, 0);  // those left unused
    }
    if (redo != Redo::nothing) derive_waits_again(programs[0]);
    EXPECT_TRUE(fails([&] { verify_all(programs, plan); }, {fault.message})) << fault.message;
  }
}

void expect_all_rejected(const Shape& shape, const std::vector<Fault>& faults) {
  expect_all_rejected(even_plan(shape), Redo::buffers_and_waits, faults);
}

using enum ActionKind;

TEST(Verifier, RejectsFaultsOfSnapshots) {
  const std::vector<Fault> faults = {
      {"do not take", [](const Victim& v) { v.drop(snapshot, 2); }},
      {"do not take", [](const Victim& v) { v.repeat(snapshot); }},
      {"do not take", [](const Victim& v) { v.find(snapshot)->bindings[0].part->count -= 16; }},
      {"after its snapshot", [](const Victim& v) { std::iter_swap(v.find(update), v.find(snapshot)); }},
      {"a snapshot takes", [](const Victim& v) { v.plan.takes_snapshots = false; }}};
  Plan plan = even_plan({});
  plan.takes_snapshots = true;
  expect_all_rejected(plan, Redo::waits, faults);
}

TEST(Snapshots, HoldUpNothingButTheirOwnGroupsNextUpdate) {
  Plan plan = even_plan({.data = 2, .zero = 1});
  plan.takes_snapshots = true;
  const std::vector<Program> programs = compile({plan, 1});
  int waits = 0;
  for (const Program& program : programs) {
    for (const Action& action : program.actions) {
      for (const ActionRef& wait : action.waits) {
        const Action& other = programs[wait.program].actions[wait.action];
        if (other.kind != snapshot) continue;
        ++waits;
        EXPECT_TRUE(action.group == other.group && (action.kind == update || action.kind == gather))
            << to_text(action);
      }
    }
  }
  EXPECT_GT(waits, 0);
}

TEST(Verifier, RejectsFaultsOfMemoryAndOrder) {
  const std::vector<Fault> faults = {
      {"outside the budget", [](const Victim& v) { v.plan.budget_bytes[0] = 10 * kMiB; }},
      {"another place", [](const Victim& v) { v.program.buffers[0].offset += 4096; }},
      {"races", [](const Victim& v) { v.find(forward, 3)->waits.clear(); }},
      {"races", [](const Victim& v) { v.find(load, 2)->waits.clear(); }},
      {"races", [](const Victim& v) { v.find(report)->waits.clear(); }},
      {"does not signal", [](const Victim& v) { v.find(load)->signals = false; }},
      {"unwritten", [](const Victim& v) { v.find(forward)->bindings.clear(); }},
      {"overwritten", [](const Victim& v) {
         v.program.buffers[v.binding(backward_input, Role::workspace).buffer].offset =
             v.program.buffers[v.binding(backward_input, Role::kept).buffer].offset;
       }}};
  expect_all_rejected(even_plan({}), Redo::nothing, faults);
}

TEST(Verifier, RejectsFaultsOfOffloading) {
  const auto of_state = [](const Victim& v, ActionKind kind, Role role) {
    return std::ranges::find_if(v.program.actions, [&](const Action& action) {
      return action.kind == kind && action.group == 2 &&
             v.program.buffers[action.bindings[0].buffer].role == role;
    });
  };
  const auto carried = [](const Victim& v, Carry carry) {
    return std::ranges::find(v.program.buffers, carry, &Buffer::carry);
  };
  const std::vector<Fault> faults = {
      {"left outdated",
       [&](const Victim& v) { v.program.actions.erase(of_state(v, write, Role::optimizer)); }},
      {"left outdated",
       [&](const Victim& v) { v.program.actions.erase(of_state(v, write, Role::gradient)); }},
      {"uses an outdated weights",
       [&](const Victim& v) { v.program.actions.erase(of_state(v, write, Role::weights)); }},
      {"uses an outdated weights",
       [&](const Victim& v) { v.program.actions.erase(of_state(v, load, Role::weights)); }},
      {"unwritten", [&](const Victim& v) { v.program.actions.erase(of_state(v, read, Role::master)); }},
      {"uses an outdated gradient", [](const Victim& v) { v.drop(clear_gaps); }},
      {"different things",
       [&](const Victim& v) {
         of_state(v, read, Role::optimizer)->bindings[0] = of_state(v, read, Role::master)->bindings[0];
       }},
      {"wrong tier", [](const Victim& v) { v.find(update)->stream = StreamKind::compute; }},
      {"does not leave what it expects",
       [&](const Victim& v) { carried(v, Carry::out)->carry = Carry::none; }}};
  const Plan plan = even_plan({.order = Order::layer_major, .virtual_stages = 8, .wave = 3, .blocks = 6});
  expect_all_rejected(offloaded(plan, {Tier::nvme, Tier::nvme, Tier::nvme}), Redo::waits, faults);
}

TEST(Verifier, RejectsFaultsOfOneProcess) {
  expect_all_rejected(
      {}, {{"must add to",
            [](const Victim& v) { v.binding(backward_weights, Role::gradient, 3).access = Access::write; }},
           {"must overwrite",
            [](const Victim& v) { v.binding(backward_weights, Role::gradient).access = Access::update; }},
           {"not complete", [](const Victim& v) { v.repeat(backward_weights, 3); }},
           {"not complete", [](const Victim& v) { v.drop(backward_weights, 3); }},
           {"not complete", [](const Victim& v) { ++v.plan.micro_batches; }},
           {"not complete",
            [](const Victim& v) { std::rotate(v.find(measure) - 2, v.find(measure), v.find(measure) + 1); }},
           {"lacks output.0/1", [](const Victim& v) { v.find(forward, 1)->micro_batch = 1; }},
           {"updates a shard again", [](const Victim& v) { v.repeat(update); }},
           {"updated weights of group 1", [](const Victim& v) { v.drop(update, 1); }},
           {"each element of group", [](const Victim& v) { v.repeat(measure, 1); }},
           {"each element of group", [](const Victim& v) { v.drop(measure, 1); }}});
}

TEST(Verifier, RejectsFaultsOfDataParallelism) {
  expect_all_rejected(
      {.data = 2, .micro_batches = 4},
      {{"not complete", [](const Victim& v) { v.drop(all_reduce); }},
       {"not complete", [](const Victim& v) { v.repeat(all_reduce); }},
       {"does not have each use once",
        [](const Victim& v) {
          std::rotate(v.find(backward_weights, 1), v.find(all_reduce, 1), v.find(all_reduce, 1) + 1);
        }},
       {"does not match",
        [](const Victim& v) {
          std::rotate(v.find(all_reduce, 1), v.find(all_reduce, 1) + 1, v.find(all_reduce, 2) + 1);
        }},
       {"process group's stream", [](const Victim& v) { v.find(all_reduce)->stream = StreamKind::upload; }},
       {"each element of group", [](const Victim& v) { v.binding(measure, Role::gradient).part.reset(); }}});
  expect_all_rejected(
      {.data = 2, .zero = 1, .micro_batches = 4},
      {{"updated weights", [](const Victim& v) { v.drop(gather); }},
       {"before their update", [](const Victim& v) { std::iter_swap(v.find(update), v.find(gather)); }},
       {"not bound to the rank's shard",
        [](const Victim& v) { v.binding(update, Role::gradient).part->first += 16; }},
       {"not open", [](const Victim& v) { v.repeat(reduce_scatter); }}});
  expect_all_rejected({.data = 2, .zero = 3, .micro_batches = 4},
                      {{"unwritten", [](const Victim& v) { v.drop(gather, 1); }},
                       {"not complete", [](const Victim& v) { v.drop(add, 1); }},
                       {"not complete", [](const Victim& v) { v.repeat(add, 1); }},
                       {"reaches outside",
                        [](const Victim& v) { v.binding(reduce_scatter, Role::target).part->count += 16; }},
                       {"does not match", [](const Victim& v) { v.repeat(gather, 1); }}});
}

TEST(Verifier, RejectsFaultsOfCompression) {
  Plan plan = even_plan({.data = 2, .micro_batches = 4});
  plan.transport = Transport::int8;
  plan.nodes = {0, 1};
  expect_all_rejected(
      plan, Redo::buffers_and_waits,
      {{"not complete", [](const Victim& v) { v.drop(compressed_all_reduce); }},
       {"the format", [](const Victim& v) { v.find(compressed_all_reduce)->kind = all_reduce; }},
       {"the format", [](const Victim& v) { v.find(all_reduce)->kind = compressed_all_reduce; }},
       {"staging memory", [](const Victim& v) { v.find(compressed_all_reduce)->bindings.pop_back(); }}});
}

TEST(Verifier, RejectsFaultsOfPipelinesAndTensorGroups) {
  // The first exchange lends the tied matrix, and the last brings its gradient back.
  expect_all_rejected(
      {.pipeline = 2},
      {{"does not match", [](const Victim& v) { v.drop(exchange); }},
       {"does not match", [](const Victim& v) { v.drop(exchange, 1); }},
       {"does not match", [](const Victim& v) { v.binding(exchange, Role::source, 1).part->count /= 2; }},
       {"does not fill", [](const Victim& v) { v.binding(exchange, Role::target, 3).part->count /= 2; }},
       {"not complete", [](const Victim& v) { v.drop(add); }},
       {"waits for ever", [](const Victim& v) {
          std::rotate(v.find(exchange, 2), v.find(exchange, 2) + 1, v.find(exchange, 3) + 1);
        }}});
  expect_all_rejected({.tensor = 2}, {{"does not match", [](const Victim& v) {
                                         std::iter_swap(v.find(backward_weights), v.find(backward_input, 1));
                                       }}});
}

TEST(Verifier, RejectsAGatherThatHoldsABlockBehindAReduceScatter) {
  Plan plan = even_plan({.data = 2, .tensor = 2, .zero = 3, .blocks = 5});
  plan.overlaps = true;
  const auto on_one_stream = [](const Victim& v) {
    for (Action& action : v.program.actions) {
      if (action.kind != gather) continue;
      action.process_group = ProcessGroup::shard;
      action.stream = StreamKind::communication;
    }
  };
  expect_all_rejected(plan, Redo::waits, {{"waits for a reduce-scatter", on_one_stream}});
}

// A fault in a pass is on every rank alike, so the ranks still agree with each other.
TEST(Verifier, RejectsFaultsOfTheResultsOnEveryRank) {
  const std::pair<int, Fault> faults[] = {
      {1, {"sum of the square_norm", [](const Victim& v) { v.drop(all_reduce, 1); }}},
      {1, {"sum of the loss", [](const Victim& v) { v.repeat(all_reduce); }}},
      {1,
       {"sum of the square_norm",
        [](const Victim& v) { v.binding(measure, Role::square_norm, 1).access = Access::write; }}},
      {1, {"is not reported", [](const Victim& v) { v.drop(report); }}},
      {3, {"does not pass unit", [](const Victim& v) { v.repeat(forward); }}}};
  for (const auto& [number, fault] : faults) {
    Plan plan = even_plan({.pipeline = 2});
    AllPrograms programs = compile_all(plan);
    for (std::vector<Program>& own : programs) {
      fault.plant({own.at(number), plan});
      derive_waits_again(own);
    }
    EXPECT_TRUE(fails([&] { verify_all(programs, plan); }, {fault.message})) << fault.message;
  }
}

// After a drain nothing has joined the streams, so the next upload must wait for work of an earlier program.
TEST(Verifier, FollowsDependenciesAcrossPrograms) {
  Plan plan = even_plan({});
  std::vector<Program> programs = compile({plan, 0});
  Program &first = programs.at(0), &drain = programs.at(2);
  const Buffer& batch = first.buffers[Victim{first, plan}.binding(load, Role::target).buffer];
  bind(drain.actions.back(), Role::workspace, drain.add(batch), Access::write);
  EXPECT_THROW(verify_order(programs), Error);
  derive_waits_again(programs);
  EXPECT_NO_THROW(verify_order(programs));
}

}  // namespace
}  // namespace strata
