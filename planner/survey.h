#pragma once

#include <optional>

#include "core/ranks.h"
#include "planner/problem.h"

namespace strata::planner {

// Finds out whether a choice fits: the cluster's sizes, in this process alone, or the free memory of running
// ranks, each of which measures itself. All of those then make the same calls.
class Survey {
 public:
  Survey() = default;
  // Keeps a reference to `device`.
  Survey(MemoryLimits free, Device& device) : free_(std::move(free)), device_(&device) {}

  // The same, but a choice fits only if a layer's experts can stay on the device for a whole visit.
  Survey without_streaming() const {
    Survey survey = *this;
    survey.may_stream_ = false;
    return survey;
  }

  MemoryLimits limits(const Problem& problem, const Choice& choice) const {
    return free_ ? *free_ : problem.limits(choice);
  }

  // Each rank's, or a running rank's own, with all that may go to disk there. Experts stream only if they do
  // not fit otherwise.
  enum class Extent : uint8_t { state, programs, with_scratch };  // each takes longer to find
  std::vector<TierBytes> footprints(const Problem& problem, const Choice& choice, Extent extent) const;

  // Of the fullest card, host or disk, once the tiers are filled.
  Usage usage(const Problem& problem, const Choice& choice, std::span<const TierBytes> leanest,
              Extent extent) const;
  Usage usage(const Problem& problem, const Choice& choice, Extent extent) const {
    return usage(problem, choice, footprints(problem, choice, extent), extent);
  }

  bool lacks_device(const Problem& problem, const Choice& choice) const;
  bool fits(const Problem& problem, const Choice& choice) const;

 private:
  std::vector<TierBytes> footprints(const Problem& problem, const Choice& choice, Extent extent,
                                    bool holds_experts) const;

  bool may_stream_ = true;
  std::optional<MemoryLimits> free_;
  Device* device_ = nullptr;
};

}  // namespace strata::planner
