#pragma once

#include <cstdint>
#include <string_view>

namespace strata {

// The format in which gradients cross slow links. They are summed in fp32 whatever it is.
enum class Transport : uint8_t { fp32, bf16, int8 };

constexpr std::string_view name_of(Transport transport) {
  return transport == Transport::fp32 ? "fp32" : transport == Transport::bf16 ? "bf16" : "int8";
}

}  // namespace strata
