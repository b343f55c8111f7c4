#pragma once

#include <map>
#include <utility>
#include <vector>

#include "parallel/program.h"

namespace strata::inline parallel {

// Actions that a pass adds among those of a program, whose indices hold until it is done.
class Insertions {
 public:
  // Those at one index keep their order. The count of actions stands for the end.
  void before(size_t index, Action action) { added_.emplace(index, std::move(action)); }
  void after(size_t index, Action action) { before(index + 1, std::move(action)); }

  Program into(Program program) {
    std::vector<Action> actions;
    actions.reserve(program.actions.size() + added_.size());
    auto next = added_.begin();
    for (size_t index = 0; index <= program.actions.size(); ++index) {
      for (; next != added_.end() && next->first == index; ++next) actions.push_back(std::move(next->second));
      if (index < program.actions.size()) actions.push_back(std::move(program.actions[index]));
    }
    program.actions = std::move(actions);
    return program;
  }

 private:
  std::multimap<size_t, Action> added_;
};

}  // namespace strata::inline parallel
