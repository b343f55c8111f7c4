#pragma once

#include <filesystem>
#include <string>

namespace strata::launcher {

// The job keys that match a DeepSpeed config, as YAML. Comments at its end list what is still to be set, what
// Strata does differently, and each key that is not carried over. A file or a value that DeepSpeed would
// refuse too is an InputError.
std::string import_deepspeed(const std::filesystem::path& path);

}  // namespace strata::launcher
