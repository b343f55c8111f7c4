#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "core/reporter.h"
#include "tests/temporary_folder.h"

namespace strata {

struct RecordingReporter : Reporter {
  void notice(std::string_view text) override { notices.emplace_back(text); }

  std::vector<std::string> notices;
};

testing::AssertionResult mentions(std::string_view text, std::initializer_list<std::string_view> parts);

// Whether `action` throws an InputError whose message has each of `parts`.
testing::AssertionResult refused(const std::function<void()>& action,
                                 std::initializer_list<std::string_view> parts);

}  // namespace strata
