#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "engine/observer.h"

namespace strata::engine {

// What a run folder's routing.json says: how many tokens each expert has lately got in a step.
struct RoutingRecord {
  static constexpr const char* kName = "routing.json";

  // Empty if the folder has none. One that cannot be read is an InputError.
  static RoutingRecord read(const std::filesystem::path& folder);

  void write(const std::filesystem::path& folder) const;

  void add(const StepMetrics& metrics);

  int64_t step = 0;                         // the last that was added
  int64_t steps = 0;                        // how many were
  std::vector<int64_t> layers;              // those that have experts
  std::vector<std::vector<double>> tokens;  // for each of them
};

}  // namespace strata::engine
