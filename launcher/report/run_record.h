#pragma once

// What a run folder says of its run, which may still be going on.

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "engine/folder/events.h"

namespace strata::launcher::report {

// A value that is not finite was not recorded.
struct Point {
  double step = 0;
  double value = 0;
};
using Curve = std::vector<Point>;

struct TierUse {
  static constexpr std::array kParts = {"weights", "gradients", "optimizer", "other"};

  int64_t rank = 0;  // the one that has the most in this tier
  std::string tier;
  std::array<double, kParts.size()> bytes = {};

  double total() const { return std::accumulate(bytes.begin(), bytes.end(), 0.0); }
};

struct Span {
  std::string name, kind;
  double start_seconds = 0;  // from the start of the step
  double seconds = 0;
};

struct Lane {
  std::string name;  // "rank 0, compute"
  std::vector<Span> spans;
};

struct Timeline {
  int64_t step = 0;  // among those traced, from 1
  double seconds = 0;
  std::vector<Lane> lanes;
  int64_t ranks_left_out = 0;
};

struct SavedStep {
  std::string name;
  std::string fault;  // if it cannot be read
  int64_t unix_seconds = 0;
  int64_t bytes = 0;
  int64_t ranks = 0;
};

struct RunRecord {
  std::string name;
  std::string job;  // as YAML
  bool is_finished = false;
  Curve loss, grad_norm, rate, tokens_per_second, held_out_loss;
  std::map<std::string, Curve> losses_of_sets;  // that are held out, by name
  Curve router_loss, worst_load;  // of a model with experts; the second is the most of any layer
  Curve layer_loads;              // in the last step, by the layer's place among those with experts
  double tokens = 0, seconds = 0;
  int64_t skipped_steps = 0;
  std::vector<TierUse> memory;
  Timeline timeline;
  std::vector<SavedStep> checkpoints;  // newest first
  std::vector<engine::RunEvent> events;
  double training_share = 0;
};

// A folder that is no run's, or a damaged file in it, is an InputError.
RunRecord read_run(const std::filesystem::path& folder);

}  // namespace strata::launcher::report
