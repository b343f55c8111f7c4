#pragma once

// Users keep their own files in an exported folder: a README, .git, a GGUF. A new export replaces only what
// Strata wrote there.

#include <filesystem>
#include <set>
#include <string>

namespace strata::engine {

// "NAME CHECKSUM" for each file but the weights, which their names tell.
std::set<std::string> fingerprint_export(const std::filesystem::path& folder);

// Those of `old` that have a namesake in `current`: the best guess for a run that kept no record of its
// files.
std::set<std::string> fingerprint_namesakes(const std::filesystem::path& old,
                                            const std::filesystem::path& current);

// Moves into `current` all of `replaced` that is neither weights nor in `own`, and removes the rest. A file
// whose name is taken gets the ending ".kept". Can be repeated after a crash.
void carry_over(const std::filesystem::path& replaced, const std::filesystem::path& current,
                const std::set<std::string>& own);

}  // namespace strata::engine
