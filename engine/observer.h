#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"
#include "core/reporter.h"

namespace strata::engine {

// What compute can be kept waiting by.
enum class WaitCause : uint8_t {
  link,  // copies between the host and the device, and updates on the device of what they bring
  disk,
  host_update,
  ranks,  // transfers between stages, and collectives on state
  checkpoint,
  data,  // that any rank had yet to read
};
constexpr int kWaitCauseCount = 6;
constexpr std::string_view kWaitCauseNames[kWaitCauseCount] = {"link",  "disk",       "host_update",
                                                               "ranks", "checkpoint", "data"};

using WaitSeconds = std::array<double, kWaitCauseCount>;

// What a step's routers did.
struct Routing {
  struct Layer {
    int64_t number = 0;
    std::vector<int64_t> tokens;  // of each expert
    double load = 0;              // the busiest expert's, over their mean
  };

  double loss = 0;            // the balancing loss, before its weight
  std::vector<Layer> layers;  // those that have experts
};

struct StepMetrics {
  int64_t step = 0;  // from 1
  int64_t total_steps = 0;
  double loss = 0;
  double grad_norm = 0;  // before clipping
  double lr = 0;
  int64_t sequences = 0;
  int64_t tokens = 0;  // in this step, padding aside
  int64_t target_tokens = 0;
  double epoch = 0;  // epochs done when this step ends
  double step_seconds = 0;
  double tokens_per_second = 0;
  double flops_per_second = 0;  // causal attention counts half, and recomputation nothing
  bool skipped = false;
  WaitSeconds waits = {};  // of the first rank's compute, by cause
  Routing routing;
  double busy_seconds = 0;  // for which this rank's own hardware worked on the step
};

struct Evaluation {
  double loss = 0;
  double perplexity = 0;
  int64_t tokens = 0;  // the targets that were scored
  std::string name = {};
  std::vector<Evaluation> sets = {};  // the named ones, of which it is the total

  Json::Object to_json() const {
    Json::Object json = {{"loss", loss}, {"perplexity", perplexity}, {"tokens", tokens}}, named;
    for (const Evaluation& set : sets) named.emplace_back(set.name, set.to_json());
    if (!sets.empty()) json.emplace_back("sets", std::move(named));
    return json;
  }
};

// Follows a training run.
class Observer : public Reporter {
 public:
  virtual void step_finished(const StepMetrics& /*metrics*/) {}

  // `step` is 0 before training.
  virtual void evaluated(int64_t /*step*/, const Evaluation& /*evaluation*/) {}
};

}  // namespace strata::engine
