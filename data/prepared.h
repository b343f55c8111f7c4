#pragma once

// Tokenized datasets in HDF5. docs/data.md has the layout, which every later version must go on reading.

#include <filesystem>
#include <memory>

#include "core/reporter.h"
#include "data/readers/reader.h"
#include "data/token_store.h"

namespace strata::data {

// The file gets its name only once it is complete. `tokenizer` may be null.
void write_prepared(const TokenStore& store, const Tokenizer* tokenizer, const std::filesystem::path& path,
                    Reporter& reporter);

// The Jinja that its conversations were rendered with; empty if the file does not say.
std::string prepared_chat_template(const std::filesystem::path& path);

std::unique_ptr<Reader> open_prepared(const std::filesystem::path& path, const Encoding& encoding);

}  // namespace strata::data
