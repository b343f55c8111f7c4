#include "engine/folder/replace_export.h"

#include <fmt/core.h>
#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <vector>

#include "core/file.h"
#include "core/io/checksum.h"
#include "core/json.h"

namespace strata::engine {
namespace {

namespace fs = std::filesystem;

bool is_weight_file(const fs::path& path) {
  return std::ranges::any_of(
      std::array{"model.safetensors", "model-[0-9]*-of-[0-9]*[0-9].safetensors",
                 "model.safetensors.index.json", "adapter_model.safetensors"},
      [&](const char* pattern) { return ::fnmatch(pattern, path.filename().c_str(), 0) == 0; });
}

// Empty for what Strata would not have written.
std::string fingerprint_file(const fs::directory_entry& entry) {
  if (entry.is_symlink() || !entry.is_regular_file() || entry.file_size() > Json::kMaxFileBytes) return "";
  const std::string bytes = read_file(entry.path(), Json::kMaxFileBytes);
  return fmt::format("{} {:016x}", entry.path().filename().string(),
                     checksum(std::as_bytes(std::span(bytes))));
}

}  // namespace

std::set<std::string> fingerprint_export(const fs::path& folder) {
  std::set<std::string> files;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (!is_weight_file(entry.path())) files.insert(fingerprint_file(entry));
  }
  files.erase("");
  return files;
}

std::set<std::string> fingerprint_namesakes(const fs::path& old, const fs::path& current) {
  std::set<std::string> files = fs::is_directory(old) ? fingerprint_export(old) : std::set<std::string>();
  std::erase_if(
      files, [&](const std::string& file) { return !fs::exists(current / file.substr(0, file.rfind(' '))); });
  return files;
}

void carry_over(const fs::path& replaced, const fs::path& current, const std::set<std::string>& own) {
  if (fs::is_directory(fs::symlink_status(replaced))) {  // what a link leads to stays where it is
    for (const fs::directory_entry& entry : std::vector(fs::directory_iterator(replaced), {})) {
      if (is_weight_file(entry.path()) || own.contains(fingerprint_file(entry))) continue;
      fs::path name = current / entry.path().filename();
      while (fs::exists(fs::symlink_status(name))) name += ".kept";
      fs::rename(entry.path(), name);
    }
  }
  fs::remove_all(replaced);
}

}  // namespace strata::engine
