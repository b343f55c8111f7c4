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

using Words = std::vector<std::string>;
using Phrases = std::initializer_list<std::string_view>;

struct RecordingReporter : Reporter {
  void notice(std::string_view text) override { notices.emplace_back(text); }

  std::vector<std::string> notices;
};

std::string contents_of(const fs::path& file);
Words names_in(const fs::path& folder);  // sorted
Words split_lines(const std::string& text);
std::string join_lines(const Words& lines);
std::string to_utf16(const std::u16string& text, bool is_big_endian = false);  // after a byte-order mark

testing::AssertionResult mentions(std::string_view text, Phrases parts);

// Whether `action` throws an InputError whose message has each of `parts`.
testing::AssertionResult refused(const std::function<void()>& action, Phrases parts);

// The same for an Error that is no InputError.
testing::AssertionResult fails(const std::function<void()>& action, Phrases parts);

}  // namespace strata
