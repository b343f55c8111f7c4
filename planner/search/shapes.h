#pragma once

// The ways to arrange a cluster's cards in stages and replicas.

#include <vector>

#include "planner/cost_model.h"
#include "planner/problem.h"

namespace strata::planner {

// Up to this many cards, every arrangement is tried, and each replica's shares are its own.
constexpr int kFewCards = 4;

struct Shape {
  // Replicas in a row that are alike, and get the same shares.
  struct Band {
    int replicas = 0;
    int worker = 0;    // of the slowest card of its first replica
    int smallest = 0;  // and of the one with the least memory
    Reach tensor;
    Crowd crowd;         // of the stage's ranks around `worker`
    int node_ranks = 1;  // of the whole job, on that node
  };
  // Of equal replicas, of unequal ones, of equal stages, of stages with unequal cards, and of stages that
  // differ in replicas.
  enum class Kind : uint8_t { replicas, mixed_replicas, pipeline, mixed_pipeline, ragged_pipeline };

  struct Stage {
    std::vector<int> workers;
    int tensor = 1;
    std::vector<Band> bands;

    int replicas() const { return static_cast<int>(workers.size()) / tensor; }
  };

  std::vector<Stage> stages;
  int ranks = 0;
  Kind kind = Kind::replicas;
  bool is_even = false;  // data x tensor x pipeline over all cards in their order, with even shares
};

// Those that agree with the job's keys, and none for round-robin order. A replica's cards are equal and in
// one node, unless the shape is even or the job's own. Stages keep sites and kinds of node together, so that
// slow links carry only activations.
std::vector<Shape> list_shapes(const Problem& problem);

}  // namespace strata::planner
