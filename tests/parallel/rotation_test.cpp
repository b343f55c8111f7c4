
#include <algorithm>
#include <cstdio>

#include "parallel/passes/passes.h"
#include "parallel/round_robin/plan_rotation.h"
#include "tests/parallel/plans.h"
#include "tests/parallel/stopwatch.h"
#include "tests/support.h"

namespace strata {
namespace {

// The same model and batch, on one rank for each that the plan has.
Plan rotated(Plan plan, int wave) {
  const int ranks = plan.layout.rank_count();
  plan.layout = {.stages = {}, .order = Order::round_robin, .wave = wave};
  for (int rank = 0; rank < ranks; ++rank) plan.layout.stages.push_back({.ranks = {rank}});
  plan.models.assign(ranks, ModelCost(plan.models.front()));
  plan.offload.groups.resize(plan.group_count());
  for (Offload::Homes& homes : plan.offload.groups) homes.weights = Tier::host;
  plan_rotation(plan);
  return plan;
}

// Its head costs `head` blocks, and the stages are balanced for that.
Plan with_head(const Shape& shape, int head) {
  Plan plan = even_plan(shape);
  for (ModelCost& model : plan.models) model.units.back().flops_per_token = 1000 * head;
  const std::vector<UnitCost>& units = plan.models.front().units;
  plan.layout.segments =
      cut_segments(units, balance_stages(units, shape.pipeline, shape.virtual_stages), shape.virtual_stages);
  return plan;
}

double idle_share(const Plan& plan) {
  double work = 0;
  for (int unit = 0; unit < plan.unit_count(); ++unit) {
    const UnitCost& cost = plan.models.front().units[unit];
    work += cost.flops_per_token / 1000 *
            (plan.recompute[unit] == Recompute::full && !cost.fuses_backward ? 4 : 3);
  }
  return 1 - work * plan.micro_batches / plan.layout.rank_count() /
                 Stopwatch(compile_all(plan), plan).step_time();
}

TEST(RoundRobin, PassesTheVerifierForRandomPlans) {
  int wave = 0;
  expect_for_random_plans(100, 9, [&](const Plan& original) {
    const Plan plan = rotated(original, wave++ % 5 + 1);
    verify_all(compile_all(plan), plan);
  });
}

// In the proportions of GPT-2 124M.
TEST(RoundRobin, IsNotStalledByAHeavyHead) {
  for (const int ranks : {2, 3, 4, 6, 8}) {
    Shape shape = {.pipeline = ranks,
                   .blocks = 12,
                   .micro_batches = 8 * ranks,
                   .recompute = ranks % 3 == 0 ? Recompute::full : Recompute::none};
    const Plan pipeline = with_head(shape, 5);
    shape.order = Order::layer_major;
    shape.wave = shape.micro_batches;
    const Plan plan = rotated(pipeline, rotation_waves(rotated(pipeline, 1), 1).front());
    const double idle = idle_share(plan), layer_major = idle_share(with_head(shape, 5)),
                 one_f_one_b = idle_share(pipeline);
    std::printf("%d ranks are idle for %.1f%% in round-robin order, %.1f%% in layer-major, %.1f%% in 1F1B\n",
                ranks, 100 * idle, 100 * layer_major, 100 * one_f_one_b);
    EXPECT_LT(idle, 0.25);
    EXPECT_LT(idle, layer_major / 2);
    EXPECT_LT(idle, ranks > 4 ? one_f_one_b / 2 : one_f_one_b + 0.01);
    EXPECT_NEAR(idle, 1 - rotation_efficiency(plan), 0.01);
  }
}

Plan deep_plan(int blocks) {
  return rotated(
      with_head({.pipeline = 4, .blocks = blocks, .micro_batches = 4, .recompute = Recompute::full}, 1), 4);
}

TEST(RoundRobin, KeepsEachPieceOfStateOnce) {
  const Plan plan = deep_plan(24);
  const int64_t elements = (24 + 2) * kMiB;
  int64_t own_bytes = 0, host_bytes = 0;
  for (int rank = 0; rank < 4; ++rank) {
    const Program program = compile({plan, rank}).front();
    EXPECT_EQ(shared_bytes(program), 2 * elements);
    for (const Buffer& buffer : program.buffers)
      own_bytes += buffer.persistent && buffer.is_state() && !buffer.shared ? buffer.bytes : 0;
    host_bytes += memory_needed({plan, rank})[static_cast<int>(Tier::host)];
  }
  EXPECT_EQ(own_bytes, 16 * elements);
  EXPECT_NEAR(host_bytes, 2 * elements + 4 * (plan.transfer_bytes + 4 * plan.batch_bytes), kMiB);
}

TEST(RoundRobin, NeedsNoMoreOfADeviceForADeeperModel) {
  const auto device_bytes = [](int blocks) {
    Plan plan = deep_plan(blocks);
    std::ranges::fill(plan.offload.groups, Offload::Homes{Tier::host, Tier::host, Tier::host});
    plan.offload.activations.assign(plan.unit_count(), Tier::host);
    int64_t most = 0;
    for (int rank = 0; rank < 4; ++rank)
      most = std::max(most, memory_needed({plan, rank})[static_cast<int>(Tier::device)]);
    return static_cast<double>(most);
  };
  EXPECT_LT(device_bytes(96), 1.1 * device_bytes(24));
}

using Actions = std::vector<Action>;

Actions::iterator find(Program& program, ActionKind kind, Role content = Role::weights, int skipped = 0) {
  const auto found = std::find_if(program.actions.begin(), program.actions.end(), [&](const Action& action) {
    const auto holds = [&](const Binding& binding) {
      return program.buffers[binding.buffer].role == content;
    };
    return action.kind == kind && std::ranges::any_of(action.bindings, holds) && skipped-- == 0;
  });
  STRATA_CHECK(found != program.actions.end());
  return found;
}

Actions::iterator last_fence(Program& program) {
  return std::ranges::find(program.actions.rbegin(), program.actions.rend(), ActionKind::fence, &Action::kind)
             .base() -
         1;
}

TEST(RoundRobin, FaultsAreFoundByTheVerifier) {
  using enum ActionKind;
  const std::pair<const char*, void (*)(Program&)> faults[] = {
      {"before the owner has given up",
       [](Program& p) { std::erase_if(p.actions, [](const Action& a) { return a.kind == fence; }); }},
      {"do not go back", [](Program& p) { p.actions.erase(last_fence(p)); }},
      {"after the last fence", [](Program& p) { p.actions.insert(find(p, fence), Action(*find(p, fence))); }},
      {"while other ranks may read",
       [](Program& p) {
         Action back = *find(p, load);
         back.kind = store;
         std::swap(back.bindings[0].buffer, back.bindings[1].buffer);
         p.actions.insert(last_fence(p), back);
       }},
      {"does not order", [](Program& p) { find(p, fence)->bindings.back().access = Access::read; }},
      {"does not match",
       [](Program& p) { p.actions.insert(last_fence(p), collective_action(fence, ProcessGroup::shard)); }},
      {"not complete", [](Program& p) { p.actions.erase(find(p, add, Role::gradient)); }},
      {"not open",
       [](Program& p) {
         p.actions.insert(find(p, add, Role::gradient), Action(*find(p, add, Role::gradient)));
       }},
      {"repeats a backward pass", [](Program& p) {
         p.actions.insert(find(p, backward_weights, Role::gradient, 1),
                          Action(*find(p, backward_weights, Role::gradient, 1)));
       }}};
  const Plan plan = rotated(with_head({.pipeline = 2, .blocks = 4, .micro_batches = 6}, 1), 2);
  for (const auto& [message, plant] : faults) {
    AllPrograms programs = compile_all(plan);
    Program& steady = programs[0].at(1);
    plant(steady);
    steady = assign_buffers(steady, {plan, 0});
    for (Buffer& buffer : steady.buffers)
      buffer.offset = buffer.offset < 0 ? int64_t{1} << 40 : buffer.offset;  // unused
    derive_waits_again(programs[0]);
    EXPECT_TRUE(fails([&] { verify_all(programs, plan); }, {message})) << message;
  }
}

}  // namespace
}  // namespace strata
