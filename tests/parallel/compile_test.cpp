#include <rapidcheck.h>

#include <algorithm>

#include "parallel/verifier/verify.h"
#include "tests/parallel/plans.h"
#include "tests/support.h"

namespace strata {
namespace {

TEST(RandomPlans, PassTheVerifierOnEveryRank) {
  int most_ranks = 0;
  const auto passes = [&](const Plan& plan) {
    verify_all(compile_all(plan), plan);
    most_ranks = std::max(most_ranks, plan.layout.rank_count());
  };
  for (const auto& [count, ranks] : {std::pair(200, 1), {1000, 4}, {1000, 10}, {60, 64}, {4, 512}})
    expect_for_random_plans(count, ranks, passes);
  passes(even_plan({.data = 16,
                    .tensor = 8,
                    .pipeline = 4,
                    .zero = 3,
                    .order = Order::interleaved,
                    .virtual_stages = 2,
                    .blocks = 8,
                    .micro_batches = 64}));
  EXPECT_EQ(most_ranks, 512);
}

// Compares every two buffers, sharing nothing with the pass or the verifier.
TEST(RandomPlans, NeverGiveTwoLiveBuffersTheSameBytes) {
  expect_for_random_plans(200, 6, [](const Plan& plan) {
    for (const Program& program : compile({plan, 0})) {
      const std::vector<Buffer>& buffers = program.buffers;
      std::vector<size_t> first(buffers.size(), SIZE_MAX), last(buffers.size(), 0);
      for (size_t index = 0; index < program.actions.size(); ++index) {
        for (const Binding& binding : program.actions[index].bindings) {
          first[binding.buffer] = std::min(first[binding.buffer], index);
          last[binding.buffer] = index;
        }
      }
      for (size_t a = 0; a < buffers.size(); ++a) {
        if (buffers[a].is_chunked()) continue;
        RC_ASSERT(buffers[a].offset % 4096 == 0);
        for (size_t b = 0; b < a; ++b) {
          const bool together =
              buffers[a].persistent || buffers[b].persistent || (first[a] <= last[b] && first[b] <= last[a]);
          const bool overlap = !buffers[b].is_chunked() && buffers[a].tier == buffers[b].tier &&
                               buffers[a].offset < buffers[b].offset + buffers[b].bytes &&
                               buffers[b].offset < buffers[a].offset + buffers[a].bytes;
          if (together && overlap) RC_FAIL(to_text(buffers[a]) + " overlaps " + to_text(buffers[b]));
        }
      }
    }
  });
}

int64_t device_bytes(const Shape& shape, int rank = 0) {
  return memory_needed({even_plan(shape), rank})[0];
}

TEST(RandomPlans, StoreEachGroupInItsFormatAndCutNoBlock) {
  int blocked = 0;
  expect_for_random_plans(4000, 6, [&](const Plan& plan) {
    const auto has_format = [](const GroupCost& group) { return group.spec.format.has_value(); };
    if (std::ranges::none_of(plan.models.front().groups, has_format)) return;
    const RankPlan rank_plan(plan, plan.layout.rank_count() - 1);
    const std::vector<Program> programs = compile(rank_plan);
    for (const Buffer& buffer : programs.front().buffers) {
      if (buffer.role != Role::weights) continue;
      const Format format = rank_plan.model().groups[buffer.owner].spec.format.value_or(Format{plan.dtype});
      RC_ASSERT(buffer.dtype == format.element);
      RC_ASSERT(buffer.origin % format.block == 0);
      RC_ASSERT(buffer.elements().count % format.block == 0);
      blocked += format.block > 16 && buffer.origin > 0 ? 1 : 0;
    }
  });
  EXPECT_GT(blocked, 10);
}

TEST(RandomPlans, CutNoBlockOfOptimizerState) {
  int cut = 0;
  expect_for_random_plans(1500, 6, [&](Plan plan) {
    plan.optimizer = adamw_state(DType::dynamic8);
    const RankPlan rank_plan(plan, plan.layout.rank_count() - 1);
    for (const Program& program : compile(rank_plan)) {
      for (const Action& action : program.actions) {
        for (const Binding& binding : action.bindings) {
          const Buffer& buffer = program.buffers[binding.buffer];
          if (!has_scales(buffer.dtype)) continue;
          const Range part = program.part_of(binding);
          RC_ASSERT(part.first % 256 == 0);
          RC_ASSERT(program.bytes_of(binding) * 256 == part.count * 260);
          cut += part.first > 0 ? 1 : 0;
        }
      }
    }
  });
  EXPECT_GT(cut, 100);
}

TEST(Collectives, ThatDifferBetweenTheRanksOfAReplicaAreFound) {
  const Plan plan = even_plan({.tensor = 2, .blocks = 2});
  Plan other = plan;
  other.models[0].units[1].collectives.backward_input.at(0).bytes *= 2;
  const AllPrograms programs = compile_all(plan);
  EXPECT_THROW(verify_communication(
                   {comm_trace_of(programs[0], {plan, 0}), comm_trace_of(programs[1], {other, 1})}, plan),
               Error);
}

TEST(Memory, GrowsPerBlockByWhatRecomputationKeeps) {
  // Each block has 18 MiB of state, and an input, kept and cheap activations of 1 MiB each.
  for (const auto& [recompute, activations] :
       {std::pair(Recompute::none, 3), {Recompute::selective, 2}, {Recompute::full, 1}}) {
    const int64_t growth = device_bytes({.blocks = 20, .recompute = recompute}) -
                           device_bytes({.blocks = 10, .recompute = recompute});
    EXPECT_EQ(growth, 10 * (18 + activations) * kMiB);
  }
}

TEST(Memory, HoldsTheShareOfStateThatEachZeroStageLeaves) {
  // Of a block's 18 MiB: 2 of weights, 4 of gradients, and 12 of the optimizer's.
  for (const auto& [zero, mib] : {std::pair(0, 18.0), {1, 6 + 12 / 8.0}, {2, 2 + 16 / 8.0}, {3, 18 / 8.0}}) {
    const auto state_bytes = [zero = zero](int blocks) {
      const Program program =
          compile({even_plan({.data = 8, .zero = zero, .blocks = blocks, .micro_batches = 8}), 5}).front();
      double bytes = 0;
      for (const Buffer& buffer : program.buffers) bytes += buffer.persistent ? buffer.bytes : 0;
      return bytes;
    };
    EXPECT_EQ(state_bytes(3) - state_bytes(2), mib * kMiB) << "ZeRO-" << zero;
  }
}

TEST(Memory, DoesNotGrowWithAccumulation) {
  for (Shape shape :
       {Shape{}, {.data = 2, .zero = 3}, {.pipeline = 4}, {.pipeline = 4, .order = Order::zero_bubble}}) {
    shape.blocks = 8;
    shape.micro_batches = 16;
    const int64_t few = device_bytes(shape);
    shape.micro_batches = 128;
    EXPECT_LE(device_bytes(shape), few * 102 / 100);
  }
}

TEST(Memory, IsNoMoreOnARankThatSitsOutTurns) {
  for (const Order order : {Order::one_f_one_b, Order::zero_bubble, Order::layer_major}) {
    Plan plan = even_plan({.data = 2,
                           .zero = 3,
                           .order = order,
                           .virtual_stages = order == Order::layer_major ? 34 : 1,
                           .blocks = 32,
                           .micro_batches = 4});
    const int64_t busy = memory_needed({plan, 1})[0];
    for (const int64_t share : {0, 1}) {
      plan.layout.stages[0].batch_shares = {3, share};
      EXPECT_LE(memory_needed({plan, 1})[0], busy);
    }
  }
}

TEST(Memory, CountsBytesIn64Bits) {
  Plan plan = even_plan({});
  plan.models[0].groups[0].elements = int64_t{151936} * 5120;
  const Program program = compile({plan, 0}).front();
  EXPECT_EQ(program.buffers[program.state.groups[0].master].bytes, 3111649280);
}

std::string steady_step(const Shape& shape) {
  const std::vector<Program> programs = compile({even_plan(shape), 0});
  EXPECT_TRUE(mentions(to_text(programs.at(1)), {"steady step", "<weights.1", ">gradient.0", "after 1:1"}));
  std::string order;
  for (const Action& action : programs.at(1).actions) order += to_text(action) + "\n";
  return order;
}

TEST(SteadyStep, UpdatesEachGroupJustAheadOfItsFirstUse) {
  EXPECT_EQ(steady_step({.blocks = 1, .micro_batches = 1}),
            "clear\n"
            "stage micro-batch 0\n"
            "load micro-batch 0\n"
            "update group 0\n"
            "forward unit 0 micro-batch 0\n"
            "update group 1\n"
            "forward unit 1 micro-batch 0\n"
            "update group 2\n"
            "forward_backward unit 2 micro-batch 0\n"
            "measure group 2\n"
            "backward_input unit 1 micro-batch 0\n"
            "backward_weights unit 1 micro-batch 0\n"
            "measure group 1\n"
            "backward_weights unit 0 micro-batch 0\n"
            "measure group 0\n"
            "store\n"
            "store\n"
            "report\n");
}

TEST(SteadyStep, GathersAUnitAheadAndReducesDuringBackward) {
  const Shape shape = {.data = 2, .zero = 3, .blocks = 3, .micro_batches = 2};
  EXPECT_TRUE(
      mentions(steady_step(shape), {"update group 2\ngather group 2\nforward unit 1 ",
                                    "reduce_scatter group 3\ngather group 1\nbackward_input unit 2 "}));
  // Nor does the next block wait for that reduction's memory.
  const Program program = compile({even_plan(shape), 0}).at(1);
  for (const Action& action : program.actions) {
    for (const ActionRef& wait : action.waits) {
      if (wait.program != 1 || action.kind == ActionKind::measure || action.stream != StreamKind::compute)
        continue;
      const Action& awaited = program.actions[wait.action];
      EXPECT_FALSE(awaited.kind == ActionKind::reduce_scatter && awaited.group == 3 &&
                   std::max(action.unit, action.group) == 2)
          << to_text(action);
    }
  }
}

}  // namespace
}  // namespace strata
