#pragma once

// The fields with which other trainers' files say whether to train on a row, a message or a part of one:
// OpenAI's `weight`, Axolotl's `train` and `train_detail`, ms-swift's `loss`, torchtune's `masked` and so on.

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/json.h"

namespace strata::data {

enum class TrainingMark : uint8_t {
  none,  // the field is no mark, or is empty
  trained,
  not_trained,
  unclear,  // a fraction, a list of ranges, or a name whose sense is not known
};

TrainingMark read_mark(std::string_view name, const Json& value);

// These take a name as plain_name gives it.
bool is_known_mark(std::string_view plain);
bool is_training_mark(std::string_view plain);  // known, or named like one
bool is_weight_or_mask(std::string_view plain);

// 0 or 1, false or true, also as a table spells them.
std::optional<bool> as_flag(const Json& value);
bool is_truth_value(const Json& value);  // false or true, and not a number

}  // namespace strata::data
