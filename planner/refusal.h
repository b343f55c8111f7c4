#pragma once

#include "core/shared_error.h"
#include "planner/survey.h"

namespace strata::planner {

struct DoesNotFit : Shared<InputError> {
  using Shared::Shared;
};

// Both throw that, with what is needed against what is available. Running ranks all call them.

// None of this choice's concessions fits. The message has the smallest change that would.
[[noreturn]] void refuse(const Problem& problem, const Choice& choice, const Survey& survey);

[[noreturn]] void refuse(const Problem& problem, const Choice& choice, const Usage& usage,
                         std::string advice);

}  // namespace strata::planner
