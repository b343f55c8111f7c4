#pragma once

// The parts of `export_checkpoint`, which tools.h declares.

#include <filesystem>

#include "checkpoint/reader.h"

namespace strata::engine {

// Writes /KIND/NAME for each tensor, in fp32 and in Hugging Face's shape; the job's keys as attributes of
// /job; the progress as attributes of the root; and config.json and the tokenizer as bytes under /files.
void write_hdf5(checkpoint::Reader& reader, const std::filesystem::path& path);

// An export is written as "OUT.PID@HOST.partial", and renamed once it is whole.
std::filesystem::path partial_export_path(const std::filesystem::path& out);

// Removes what killed exports left in the folder of `out`. Whether a process of another host lives cannot be
// told, so its files go only if they were for `out` too, which no more than one export can write.
void remove_abandoned_exports(const std::filesystem::path& out);

}  // namespace strata::engine
