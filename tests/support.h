#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "core/reporter.h"
#include "tests/namespaces.h"

namespace strata {

// A new folder, removed with its contents at the end of the scope.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::filesystem::path& path() const { return path_; }

  // Makes the file, and any folder above it.
  std::filesystem::path write(const std::filesystem::path& name, std::string_view contents) const;

 private:
  std::filesystem::path path_;
};

struct RecordingReporter : Reporter {
  void notice(std::string_view text) override { notices.emplace_back(text); }

  std::vector<std::string> notices;
};

testing::AssertionResult mentions(std::string_view text, std::initializer_list<std::string_view> parts);

// Whether `action` throws an InputError whose message has each of `parts`.
testing::AssertionResult refused(const std::function<void()>& action,
                                 std::initializer_list<std::string_view> parts);

}  // namespace strata
