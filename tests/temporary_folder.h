#pragma once

#include <cstdlib>
#include <string>

#include "core/error.h"
#include "core/file.h"
#include "tests/namespaces.h"

namespace strata {

// A new folder, removed with its contents at the end of the scope.
class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string pattern = fs::temp_directory_path() / "strata-test-XXXXXX";
    STRATA_CHECK(::mkdtemp(pattern.data()) != nullptr);
    path_ = pattern;
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const fs::path& path() const { return path_; }

  // Makes the file, and any folder above it.
  fs::path write(const fs::path& name, std::string_view contents) const {
    fs::path file = path_ / name;
    fs::create_directories(file.parent_path());
    File::create(file).write(contents);
    return file;
  }

 private:
  fs::path path_;
};

}  // namespace strata
