#include <rapidcheck.h>

#include <algorithm>
#include <sstream>

#include "parallel/compile.h"
#include "parallel/passes/passes.h"
#include "parallel/verifier/verify.h"
#include "tests/support.h"

namespace strata {
namespace {

constexpr int64_t kMiB = 1 << 20;

// An embedding, `blocks` blocks and a head. `size` gives each byte count.
Plan make_plan(int blocks, int micro_batches, bool tied, Recompute recompute,
               const std::function<int64_t()>& size) {
  Plan plan = {.dtype = DType::bf16,
               .micro_batches = micro_batches,
               .batch_bytes = size(),
               .scratch_bytes = size(),
               .transfer_bytes = size(),
               .budget_bytes = {INT64_MAX, INT64_MAX}};
  plan.model.units.push_back({.groups = {0}, .output_bytes = size()});
  for (int block = 1; block <= blocks; ++block) {
    plan.model.units.push_back({.groups = {block},
                                .output_bytes = size(),
                                .kept_bytes = size(),
                                .cheap_bytes = size(),
                                .pending_bytes = size(),
                                .workspace_bytes = size()});
  }
  plan.model.units.push_back(
      {.groups = {blocks + 1, tied ? 0 : blocks + 2}, .workspace_bytes = size(), .fuses_backward = true});
  for (int group = 0; group < blocks + (tied ? 2 : 3); ++group) plan.model.group_elements.push_back(size());
  plan.model.constant_bytes = size();
  plan.model.logit_bytes = size();
  plan.recompute.assign(plan.model.units.size(), recompute);
  return plan;
}

Plan even_plan(int blocks = 2, int micro_batches = 3, Recompute recompute = Recompute::none) {
  return make_plan(blocks, micro_batches, true, recompute, [] { return kMiB; });
}

Plan random_plan() {
  const int blocks = *rc::gen::inRange(1, 7);
  const int micro_batches = *rc::gen::inRange(1, 6);
  Plan plan = make_plan(blocks, micro_batches, *rc::gen::arbitrary<bool>(), Recompute::none,
                        [] { return *rc::gen::resize(100, rc::gen::inRange<int64_t>(1, 50'000)); });
  for (Recompute& recompute : plan.recompute) recompute = static_cast<Recompute>(*rc::gen::inRange(0, 3));
  plan.dtype = *rc::gen::element(DType::f32, DType::bf16);
  plan.purpose = *rc::gen::element(Purpose::train, Purpose::train, Purpose::evaluate, Purpose::predict);
  return plan;
}

void expect_for_random_plans(const std::function<void(const Plan&)>& property) {
  const auto result = rc::detail::checkTestable([&] { property(random_plan()); }, rc::detail::TestMetadata{},
                                                rc::detail::TestParams{.seed = 1, .maxSuccess = 200});
  std::ostringstream message;
  rc::detail::printResultMessage(result, message);
  EXPECT_TRUE(result.is<rc::detail::SuccessResult>()) << message.str();
}

TEST(RandomPlans, PassTheVerifier) {
  expect_for_random_plans([](const Plan& plan) { verify(compile(plan), plan); });
}

// Compares every two buffers, sharing nothing with the pass or the verifier.
TEST(RandomPlans, NeverGiveTwoLiveBuffersTheSameBytes) {
  expect_for_random_plans([](const Plan& plan) {
    for (const Program& program : compile(plan)) {
      const std::vector<Buffer>& buffers = program.buffers;
      std::vector<size_t> first(buffers.size(), SIZE_MAX), last(buffers.size(), 0);
      for (size_t index = 0; index < program.actions.size(); ++index) {
        for (const Binding& binding : program.actions[index].bindings) {
          first[binding.buffer] = std::min(first[binding.buffer], index);
          last[binding.buffer] = index;
        }
      }
      for (size_t a = 0; a < buffers.size(); ++a) {
        RC_ASSERT(buffers[a].offset % 4096 == 0);
        for (size_t b = 0; b < a; ++b) {
          const bool together =
              buffers[a].persistent || buffers[b].persistent || (first[a] <= last[b] && first[b] <= last[a]);
          const bool overlap = buffers[a].tier == buffers[b].tier &&
                               buffers[a].offset < buffers[b].offset + buffers[b].bytes &&
                               buffers[b].offset < buffers[a].offset + buffers[a].bytes;
          if (together && overlap) RC_FAIL(to_text(buffers[a]) + " overlaps " + to_text(buffers[b]));
        }
      }
    }
  });
}

TEST(Memory, GrowsPerBlockByWhatRecomputationKeeps) {
  // Each block has 18 MiB of state, and an input, kept and cheap activations of 1 MiB each.
  for (const auto& [recompute, activations] :
       {std::pair(Recompute::none, 3), {Recompute::selective, 2}, {Recompute::full, 1}}) {
    const int64_t growth =
        memory_needed(even_plan(20, 2, recompute))[0] - memory_needed(even_plan(10, 2, recompute))[0];
    EXPECT_EQ(growth, 10 * (18 + activations) * kMiB);
  }
}

TEST(Memory, DoesNotGrowWithAccumulation) {
  EXPECT_EQ(memory_needed(even_plan(4, 64))[0], memory_needed(even_plan(4, 2))[0]);
}

TEST(Memory, CountsBytesIn64Bits) {
  Plan plan = even_plan();
  plan.model.group_elements[0] = int64_t{151936} * 5120;
  const Program program = compile(plan).front();
  EXPECT_EQ(program.buffers[program.state.groups[0].master].bytes, 3111649280);
}

TEST(SteadyStep, UpdatesEachGroupJustAheadOfItsFirstUse) {
  const std::vector<Program> programs = compile(even_plan(1, 1));
  std::string order;
  for (const Action& action : programs.at(1).actions) order += to_text(action) + "\n";
  EXPECT_EQ(order,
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
  EXPECT_TRUE(mentions(to_text(programs.at(1)), {"steady step", "<weights.1", "+gradient.0", "after 1:1"}));
}

Action& find_action(Program& program, ActionKind kind, int micro_batch = -1) {
  return *std::find_if(program.actions.begin(), program.actions.end(), [&](const Action& action) {
    return action.kind == kind && action.micro_batch == micro_batch;
  });
}

Binding& find_binding(Action& action, Role role) {
  return *std::find_if(action.bindings.begin(), action.bindings.end(),
                       [&](const Binding& binding) { return binding.role == role; });
}

struct Fault {
  const char* message;
  void (*plant)(Program& steady, Plan& plan);
};

TEST(Verifier, RejectsPlantedFaults) {
  const Fault faults[] = {
      {"outside the budget", [](Program&, Plan& plan) { plan.budget_bytes[0] = 10 * kMiB; }},
      {"another place", [](Program& steady, Plan&) { steady.buffers[0].offset += 4096; }},
      {"races", [](Program& steady, Plan&) { find_action(steady, ActionKind::forward, 1).waits.clear(); }},
      {"races", [](Program& steady, Plan&) { find_action(steady, ActionKind::load, 2).waits.clear(); }},
      {"races", [](Program& steady, Plan&) { find_action(steady, ActionKind::report).waits.clear(); }},
      {"does not signal",
       [](Program& steady, Plan&) { find_action(steady, ActionKind::load, 0).signals = false; }},
      {"unwritten",
       [](Program& steady, Plan&) { find_action(steady, ActionKind::forward, 0).bindings.clear(); }},
      {"overwritten",
       [](Program& steady, Plan&) {
         Action& action = find_action(steady, ActionKind::backward_input, 0);
         steady.buffers[find_binding(action, Role::workspace).buffer].offset =
             steady.buffers[find_binding(action, Role::kept).buffer].offset;
       }},
      {"must add to",
       [](Program& steady, Plan&) {
         find_binding(find_action(steady, ActionKind::backward_weights, 1), Role::gradient).access =
             Access::write;
       }},
      {"must overwrite",
       [](Program& steady, Plan&) {
         find_binding(find_action(steady, ActionKind::backward_weights, 0), Role::gradient).access =
             Access::update;
       }},
      {"2 times",
       [](Program& steady, Plan&) { find_action(steady, ActionKind::backward_weights, 2).micro_batch = 1; }},
      {"0 times", [](Program&, Plan& plan) { ++plan.micro_batches; }},
      {"the update reaches",
       [](Program& steady, Plan&) { find_action(steady, ActionKind::update).group = 1; }},
      {"norm is taken", [](Program& steady, Plan&) { find_action(steady, ActionKind::measure).group = 0; }},
  };
  for (const Fault& fault : faults) {
    Plan plan = even_plan();
    std::vector<Program> programs = compile(plan);
    fault.plant(programs.at(1), plan);
    try {
      verify(programs, plan);
      ADD_FAILURE() << "not found: " << fault.message;
    } catch (const Error& error) {
      EXPECT_TRUE(mentions(error.what(), {fault.message}));
    }
  }
}

// After a drain nothing has joined the streams, so the next upload must wait for work of an earlier program.
TEST(Verifier, FollowsDependenciesAcrossPrograms) {
  std::vector<Program> programs = compile(even_plan());
  Program& drain = programs.at(2);
  const Program& first = programs.at(0);
  const Buffer& batch = first.buffers[first.actions.at(3).bindings.at(1).buffer];
  bind(drain.actions.back(), Role::workspace, drain.add(batch), Access::write);
  EXPECT_THROW(verify_order(programs), Error);
  for (Program& program : programs) {
    for (Action& action : program.actions) action.waits.clear();
  }
  EXPECT_NO_THROW(verify_order(add_waits(programs)));
}

}  // namespace
}  // namespace strata
