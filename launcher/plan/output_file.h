#pragma once

// The files that `strata plan` and `strata profile` write. Each starts with a line that names its kind and
// has a checksum of the rest, so that they replace only their own earlier work, and never what a user has
// edited.

#include <filesystem>
#include <initializer_list>
#include <string_view>

namespace strata::launcher {

struct OutputKind {
  std::string_view option, name;
  bool is_json = false;  // an object; otherwise YAML
};

constexpr OutputKind kPlanFile = {"--out", "plan"}, kProfileFile = {"--out", "profile"},
                     kTraceFile = {"--trace", "trace", true};

// Before the work whose result it is to hold. Throws an InputError if writing would fail, or lose something.
// `others` are the command's other files. An empty path is no file, and passes.
void check_output(const OutputKind& kind, const std::filesystem::path& path,
                  std::initializer_list<std::filesystem::path> others = {});

// Checks again, since the work takes a while.
void write_output(const OutputKind& kind, const std::filesystem::path& path, std::string_view text);

}  // namespace strata::launcher
