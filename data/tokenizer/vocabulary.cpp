#include "data/tokenizer/vocabulary.h"

#include <bit>

#include "core/error.h"
#include "core/hash.h"

namespace strata::data {

Vocabulary::Vocabulary(int64_t most_tokens) : slots_(std::bit_ceil<size_t>(2 * most_tokens + 2), kNone) {}

bool Vocabulary::add(std::string_view spelling, int32_t id) {
  STRATA_CHECK(id >= 0 && id < kMaxSize && 2 * token_count_ < std::ssize(slots_));
  if (id >= id_limit()) places_.resize(id + 1);
  int32_t& slot = slots_[slot_of(spelling)];
  if (slot != kNone || places_[id].offset != kNone) return false;
  slot = id;
  places_[id] = {static_cast<int32_t>(spellings_.size()), static_cast<int32_t>(spelling.size())};
  spellings_ += spelling;
  ++token_count_;
  return true;
}

std::string_view Vocabulary::spelling(int32_t id) const {
  if (id < 0 || id >= id_limit() || places_[id].offset == kNone) return {};
  return {spellings_.data() + places_[id].offset, static_cast<size_t>(places_[id].bytes)};
}

size_t Vocabulary::slot_of(std::string_view spelling) const {
  const size_t mask = slots_.size() - 1;
  size_t slot = quick_hash(spelling) & mask;
  while (slots_[slot] != kNone && this->spelling(slots_[slot]) != spelling) slot = (slot + 1) & mask;
  return slot;
}

}  // namespace strata::data
