#pragma once

#include <deque>
#include <utility>
#include <vector>

#include "parallel/program.h"

namespace strata::inline parallel {

// Actions that a pass adds among those of a program, whose indices hold until it is done.
class Insertions {
 public:
  // Those at one index keep their order. The count of actions stands for the end.
  void before(size_t index, Action action) { added_.emplace_back(index, std::move(action)); }
  void after(size_t index, Action action) { before(index + 1, std::move(action)); }

  Program into(Program program) {
    if (added_.empty()) return program;
    const size_t count = program.actions.size();
    std::vector<size_t> next(count + 2);  // a counting sort: where the next action of each index goes
    for (const auto& [index, action] : added_) ++next[index + 1];
    for (size_t index = 0; index < count; ++index) next[index + 1] += next[index] + 1;
    std::vector<Action> actions(count + added_.size());
    for (auto& [index, action] : added_) actions[next[index]++] = std::move(action);
    for (size_t index = 0; index < count; ++index) actions[next[index]] = std::move(program.actions[index]);
    program.actions = std::move(actions);
    return program;
  }

 private:
  std::deque<std::pair<size_t, Action>> added_;
};

}  // namespace strata::inline parallel
