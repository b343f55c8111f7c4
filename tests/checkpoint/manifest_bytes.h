#pragma once

#include <string>

#include "core/io/checksum.h"

namespace strata::checkpoint {

constexpr size_t kFormatOffset = 16;  // in a manifest's file, after the magic and the checksum

// Makes the checksum agree with a file that has been edited.
inline std::string with_checksum(std::string bytes) {
  const uint64_t sum = checksum(std::as_bytes(std::span(bytes).subspan(kFormatOffset)));
  return bytes.replace(8, 8, reinterpret_cast<const char*>(&sum), 8);
}

}  // namespace strata::checkpoint
