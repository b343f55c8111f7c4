#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace strata::job {

// Turns the paths that a user wrote into paths that this process can open.
struct PathRules {
  std::filesystem::path base;  // where relative paths start; empty: the working directory
  std::filesystem::path home;  // what a leading ~ stands for; empty: ~ is an ordinary name

  std::filesystem::path resolve(std::string_view text) const;

  // The same for a path that may be a glob. Wildcards count in `text` only, not in the folders above it.
  std::string resolve_glob(std::string_view text) const;
};

// The same place, from any working directory.
std::filesystem::path absolute_path(const std::filesystem::path& path);

// NAME or OWNER/NAME, in the letters that the Hub allows.
bool has_hub_id_form(std::string_view text);

}  // namespace strata::job
