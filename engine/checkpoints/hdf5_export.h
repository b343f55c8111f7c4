#pragma once

#include <filesystem>

#include "checkpoint/reader.h"

namespace strata::engine {

// Writes /KIND/NAME for each tensor, in fp32 and in Hugging Face's shape; the job's keys as attributes of
// /job; the progress as attributes of the root; and config.json and the tokenizer as bytes under /files.
void write_hdf5(checkpoint::Reader& reader, const std::filesystem::path& path);

}  // namespace strata::engine
