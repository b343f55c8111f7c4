#include "job/paths.h"

#include <algorithm>
#include <cctype>

#include "core/file.h"

namespace strata::job {
namespace {

namespace fs = std::filesystem;

// Drops "." and ".." unless a symbolic link would then lead elsewhere.
fs::path tidy(const fs::path& path) {
  const fs::path normal = path.lexically_normal();
  fs::path above;
  for (const fs::path& part : path) {
    std::error_code ignored;
    if (part == ".." && !above.empty()) {
      const fs::path real = fs::weakly_canonical(above / part, ignored);
      if (real != fs::weakly_canonical((above / part).lexically_normal(), ignored)) return path;
    }
    above /= part;
  }
  return normal.has_filename() || !normal.has_relative_path() ? normal : normal.parent_path();
}

std::string escape_wildcards(const fs::path& folder) {
  std::string escaped;
  for (const char letter : folder.string()) {
    const bool is_wildcard = letter == '*' || letter == '?' || letter == '[';
    escaped += is_wildcard ? std::string{'[', letter, ']'} : std::string(1, letter);
  }
  return escaped;
}

}  // namespace

fs::path PathRules::resolve(std::string_view text) const {
  if (!home.empty() && text.starts_with("~/")) return tidy(home / text.substr(2));
  return tidy(base / text);
}

std::string PathRules::resolve_glob(std::string_view text) const {
  const fs::path literal = resolve(text);
  if (text.find_first_of("*?[") == std::string_view::npos || path_exists(literal)) return literal;
  return PathRules{escape_wildcards(base), escape_wildcards(home)}.resolve(text);
}

fs::path absolute_path(const fs::path& path) {
  return tidy(fs::absolute(path));
}

bool has_hub_id_form(std::string_view text) {
  const auto is_name = [](std::string_view name) {
    const auto is_allowed = [](unsigned char letter) {
      return std::isalnum(letter) != 0 || letter == '_' || letter == '-' || letter == '.';
    };
    return !name.empty() && name[0] != '.' && std::all_of(name.begin(), name.end(), is_allowed);
  };
  const size_t slash = text.find('/');
  if (text.ends_with(".json")) return false;
  return is_name(text.substr(0, slash)) &&
         (slash == std::string_view::npos || is_name(text.substr(slash + 1)));
}

}  // namespace strata::job
