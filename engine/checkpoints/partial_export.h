#pragma once

// An export is written under another name, beside its own, and renamed once it is whole.

#include <filesystem>

namespace strata::engine {

// "OUT.PID@HOST.partial"
std::filesystem::path partial_export_path(const std::filesystem::path& out);

// Removes what killed exports left in the folder of `out`. Whether a process of another host lives cannot be
// told, so its files go only if they were for `out` too, which no more than one export can write.
void remove_abandoned_exports(const std::filesystem::path& out);

}  // namespace strata::engine
