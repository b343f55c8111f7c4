#include "tests/support.h"

#include <cstdlib>

#include "core/error.h"
#include "core/file.h"

namespace strata {

TemporaryFolder::TemporaryFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "strata-test-XXXXXX";
  STRATA_CHECK(::mkdtemp(pattern.data()) != nullptr);
  path_ = pattern;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::filesystem::path TemporaryFolder::write(const std::filesystem::path& name,
                                             std::string_view contents) const {
  std::filesystem::path file = path_ / name;
  std::filesystem::create_directories(file.parent_path());
  File::create(file).write(contents);
  return file;
}

testing::AssertionResult mentions(std::string_view text, std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts) {
    if (text.find(part) == std::string_view::npos) {
      return testing::AssertionFailure() << '"' << part << "\" is missing from: " << text;
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult refused(const std::function<void()>& action,
                                 std::initializer_list<std::string_view> parts) {
  try {
    action();
  } catch (const InputError& error) {
    return mentions(error.what(), parts);
  }
  return testing::AssertionFailure() << "the input was accepted";
}

}  // namespace strata
