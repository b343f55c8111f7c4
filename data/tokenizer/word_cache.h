#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "core/hash.h"

namespace strata::data {

// The ids of recent short words, in fixed memory. A word has one slot, and evicts what it finds there.
class WordCache {
 public:
  class alignas(64) Slot {
   public:
    bool holds(std::string_view word) const { return word == std::string_view(word_.data(), word_bytes_); }
    std::span<const int32_t> ids() const { return {ids_.data(), id_count_}; }

    // Does nothing if they do not fit.
    void store(std::string_view word, std::span<const int32_t> ids) {
      if (word.size() > word_.size() || ids.size() > ids_.size()) return;
      word_bytes_ = static_cast<uint8_t>(word.size());
      id_count_ = static_cast<uint8_t>(ids.size());
      std::copy(word.begin(), word.end(), word_.begin());
      std::copy(ids.begin(), ids.end(), ids_.begin());
    }

   private:
    uint8_t word_bytes_ = 0;
    uint8_t id_count_ = 0;
    std::array<char, 26> word_{};
    std::array<int32_t, 9> ids_{};
  };

  Slot& slot_of(std::string_view word) { return slots_[quick_hash(word) % kSlots]; }

 private:
  static constexpr size_t kSlots = size_t{1} << 16;

  std::vector<Slot> slots_ = std::vector<Slot>(kSlots);
};

}  // namespace strata::data
