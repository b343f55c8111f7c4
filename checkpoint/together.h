#pragma once

// How the ranks that save or load a checkpoint succeed or fail as one. All members of the group call these.

#include <functional>
#include <string>

#include "core/rank_group.h"
#include "core/shared_error.h"

namespace strata::checkpoint {

// Runs `work`, which does not communicate. If it throws on any rank, all throw a Shared error with that
// message.
void together(RankGroup& ranks, const std::function<void()>& work);

// Bytes as a message, of whole words.
inline Tensor as_message(std::span<std::byte> bytes) {
  return Tensor::vector(bytes.data(), DType::i32, divide_up(std::ssize(bytes), 4));
}

}  // namespace strata::checkpoint
