#pragma once

// What the simulations so far have shown of the formulas, which err alike for candidates that are alike.

#include <array>
#include <map>

#include "planner/search/candidate.h"

namespace strata::planner {

class Corrections {
 public:
  // Candidates are alike at three levels: in all but details, in their shape and order, and in their kind
  // of shape.
  using Class = std::array<int64_t, 7>;
  using Classes = std::array<Class, 3>;
  static Classes classes_of(const Candidate& candidate, const Shape& shape);

  // `error` is simulated over estimated seconds.
  void note(const Classes& classes, double error);

  // The error to hope for. The less alike the simulated candidates are, the more hopeful it is.
  double hoped_error(const Classes& classes) const;

  // The widest class of which nothing is known yet, or else the narrowest.
  const Class& next_to_learn(const Classes& classes) const;

 private:
  struct Errors {
    double least = 0, sum = 0;
    int count = 0;
  };
  std::map<Class, Errors> errors_;
};

}  // namespace strata::planner
