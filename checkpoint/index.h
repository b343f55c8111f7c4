#pragma once

// The part of a manifest that one rank's file carries at its start, in a checkpoint of several ranks: that
// file's checksums and extents. So no rank writes or reads the whole.

#include <span>
#include <string>

#include "checkpoint/manifest.h"

namespace strata::checkpoint {

// What an index of so many encoded bytes takes in its file.
int64_t index_bytes_for(int64_t encoded_bytes);

// The blocks of a file's index. In place of a checksum each has a key, which the block's seal must match.
std::vector<Block> index_blocks(const Manifest& manifest, int file);

// Whether the first 8 bytes of such a block are the seal of the others.
bool is_sealed(std::span<const std::byte> block, uint64_t key);

// Those blocks' bytes, for an encoded manifest of one file.
std::string seal_index(std::string_view encoded, const Manifest& manifest, int file);

// Takes the blocks' bytes, and adds what they say to the manifest. Any fault is an InputError that starts
// with `source`.
void add_index(std::string_view sealed, int file, std::string_view source, Manifest& manifest);

}  // namespace strata::checkpoint
