#include "planner/search/corrections.h"

#include <algorithm>

namespace strata::planner {
namespace {

// For each level, and where nothing is known.
constexpr double kHopes[] = {0.995, 0.965, 0.93}, kFirstHope = 0.9;

// A few shapes are several times slower than they seem, which says little of the others of their kind.
constexpr double kMostErrorOfKind = 1.4;

}  // namespace

Corrections::Classes Corrections::classes_of(const Candidate& candidate, const Shape& shape) {
  const Settings& settings = candidate.settings;
  const auto order = static_cast<int>(settings.order), offloading = static_cast<int>(settings.offloading);
  const int zero = std::max(settings.zero, 1);
  const int segments = settings.order == Order::interleaved ? settings.virtual_stages : settings.wave;
  return {{{candidate.shape, order * 4 + offloading, zero * 4 + static_cast<int>(settings.recompute),
            segments, settings.micro_batch, 0, settings.expert},
           {candidate.shape, order, settings.offloading > Offloading::optimizer ? 1 : 0, zero > 1 ? 1 : 0, 0,
            1, settings.expert},
           {static_cast<int>(shape.kind), order, offloading, zero > 1 ? 1 : 0, 0, 2,
            settings.expert > 1 ? 1 : 0}}};
}

void Corrections::note(const Classes& classes, double error) {
  for (const Class& each : classes) {
    Errors& errors = errors_.try_emplace(each, Errors{error}).first->second;
    errors = {std::min(errors.least, error), errors.sum + std::min(error, kMostErrorOfKind),
              errors.count + 1};
  }
}

double Corrections::hoped_error(const Classes& classes) const {
  for (size_t level = 0; level < classes.size(); ++level) {
    const auto found = errors_.find(classes[level]);
    if (found == errors_.end()) continue;
    const Errors& errors = found->second;
    return kHopes[level] * (level + 1 < classes.size() ? errors.least : errors.sum / errors.count);
  }
  return kFirstHope;
}

const Corrections::Class& Corrections::next_to_learn(const Classes& classes) const {
  return *std::find_if(classes.rbegin(), classes.rend() - 1,
                       [&](const Class& each) { return !errors_.contains(each); });
}

}  // namespace strata::planner
