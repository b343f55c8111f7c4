#pragma once

// What a block or a byte costs on a shape's cards and links, with nothing else running.

#include <array>
#include <map>
#include <tuple>

#include "planner/search/shapes.h"

namespace strata::planner {

// So much, and so much more for each block of the stage.
struct Line {
  double fixed = 0, each = 0;

  double at(int layers) const { return fixed + each * layers; }
};

// Of the slowest member, for each byte and for each call.
struct CollectiveCost {
  double per_byte = 0, latency = 0;
  double per_summed_byte = 0;  // of fp32 gradients, which may be compressed
};

struct StageLinks {
  CollectiveCost sharers, copies, next;
  int sharer_count = 1;
  CollectiveCost expert_sharers, expert_copies;
  int expert_sharer_count = 1;
};

// Remembers its answers, so it is not for several threads at once.
class RoughCosts {
 public:
  // Keeps references to all.
  RoughCosts(const Problem& problem, const std::vector<Shape>& shapes)
      : problem_(problem), cluster_(problem.cluster), workers_(problem.workers), shapes_(shapes) {}

  const Problem& problem() const { return problem_; }
  const Shape& shape(int number) const { return shapes_[number]; }

  // Of one micro-batch, forward and backward, on a band of stage `number` of `count`.
  Line turn_seconds(const Shape::Band& band, int number, int count, const Settings& settings,
                    int64_t micro_batch);

  // For each stage.
  const std::vector<StageLinks>& links_of(int shape, const Settings& settings);

 private:
  struct UnitSeconds {
    std::array<std::array<double, 3>, 3> by_recompute =
        {};                                // of the embedding, a block on average, and the head
    double saved_by_weight_gradients = 0;  // of a block, if they run beside another's collectives
  };

  const UnitSeconds& seconds_of(const Shape::Band& band, const Settings& settings, int64_t micro_batch);

  const Problem& problem_;
  const Cluster& cluster_;
  const std::vector<Worker>& workers_;
  const std::vector<Shape>& shapes_;
  std::map<std::tuple<int, Reach, Reach, int, bool, int64_t>, UnitSeconds> seconds_;
  std::map<std::array<int, 3>, std::vector<StageLinks>> links_;
};

}  // namespace strata::planner
