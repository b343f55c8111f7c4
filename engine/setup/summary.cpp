#include "engine/setup/summary.h"

#include <algorithm>

#include "checkpoint/levels.h"
#include "core/text.h"
#include "engine/setup/describe_plan.h"
#include "planner/keys/make_layout.h"

namespace strata::engine {
namespace {

std::string describe_attention(Device& device, const Model& model, DType dtype) {
  std::string text;
  for (const ops::AttentionShape& shape : model.attention_shapes) {
    const std::string part = device.describe_attention(shape, dtype);
    if (text.find(part) == std::string::npos) text += (text.empty() ? "" : "; ") + part;
  }
  return text;
}

// The text of the rank that has most of something, or nothing if none has any.
template <typename Describe>
std::string of_fullest(int64_t own, Ranks& ranks, const Describe& describe) {
  const std::vector<int64_t> all = ranks.share(own);
  const auto fullest = std::max_element(all.begin(), all.end()) - all.begin();
  if (all[fullest] == 0) return "";
  const std::string text = ranks.group().all_gather(ranks.rank() == fullest ? describe() : "")[fullest];
  return ranks.size() == 1 ? text : fmt::format("on rank {}, which has the most, {}", fullest, text);
}

int64_t offloaded_bytes(const planner::CompiledPlan& plan) {
  int64_t bytes = 0;
  for (const Buffer& buffer : plan.programs.front().buffers) bytes += buffer.is_chunked() ? buffer.bytes : 0;
  return bytes;
}

void report_plan(const Job& job, const planner::CompiledPlan& plan, Ranks& ranks) {
  const auto tell = [&](std::string_view topic, int64_t amount,
                        std::string (*describe)(const planner::CompiledPlan&)) {
    const std::string text = of_fullest(amount, ranks, [&] { return describe(plan); });
    if (!text.empty()) ranks.reporter().fact(topic, text);
  };
  ranks.reporter().fact("plan", describe_batches(plan));
  tell("memory", arena_bytes(plan.programs)[static_cast<int>(Tier::device)], describe_memory);
  if (const int64_t bytes = checkpoint::kGenerations * plan.rank_plan().saved_bytes();
      plan.plan.takes_snapshots && job.checkpoint.memory_every.is_on())
    ranks.reporter().fact("shared", of_fullest(bytes, ranks, [&] {
                            return format_bytes(bytes) + " more of host memory, for two checkpoints";
                          }));
  tell("offload", offloaded_bytes(plan), describe_homes);
  tell("tiers", offloaded_bytes(plan), describe_tiers);
  if (plan.plan.purpose == Purpose::train) tell("traffic", offloaded_bytes(plan), describe_traffic);
}

}  // namespace

void report_setup(const Job& job, const planner::CompiledPlan& plan, const Model& model, Device& device,
                  Ranks& ranks) {
  Reporter& reporter = ranks.reporter();
  reporter.fact("device", device.info().description);
  if (!device.info().shares_host_memory)
    reporter.fact("attention", describe_attention(device, model, plan.shape.dtype));
  if (ranks.size() > 1) reporter.fact("layout", planner::describe(plan.plan.layout, job.parallel));
  report_plan(job, plan, ranks);
}

}  // namespace strata::engine
