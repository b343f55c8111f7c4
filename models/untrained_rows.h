#pragma once

#include <cstdint>
#include <vector>

#include "models/files/model_writer.h"

namespace strata::models {

// Which of the rising `ids` have a row in `table`, an embedding or a head, that training never set apart:
//  - Rows of tokens that no text had get the same gradient, so they end up parallel to each other.
//  - In an untied embedding they get none, and decay to nothing.
//  - `resize_token_embeddings` starts a new row as the mean of the others, or as it starts any weight.
// `is_added` says, for each row, whether its token is special or lacks a text. Most such rows are of those.
std::vector<int32_t> find_untrained_rows(const Parameter& table, const ReadParameter& read,
                                         const std::vector<int32_t>& ids, const std::vector<bool>& is_added);

}  // namespace strata::models
