#pragma once

// The kernels on both ends of a compressed message, whose layout is in core/message_format.h.
//
// `format` is bf16 or int8, n is a multiple of kMessageBlock, and each row starts at a multiple of 16 bytes.
// Sums are taken in fp32, from zero and in the order of the operands and their rows, so every back end gives
// the same bits. These two need no scratch, and also run on the communication stream.

#include <cstdint>

#include "core/tensor.h"
#include "core/transport.h"

namespace strata::ops {

// message = x + the rows of `terms`
struct Compress {
  Transport format = Transport::int8;
  ConstTensor x;      // [n] fp32
  ConstTensor terms;  // [any, n] fp32, optional
  Tensor message;     // [message_words(format, n)] i32; its padding is left alone

  // int8 rounds element i with rounding_bits(seed, first_element + i).
  uint32_t seed = 0;
  int64_t first_element = 0;
};

// y = x + the rows of `terms` + what the rows of `messages` hold
struct SumCompressed {
  Transport format = Transport::int8;
  ConstTensor x;         // [n] fp32, optional; may be y
  ConstTensor terms;     // [any, n] fp32, optional
  ConstTensor messages;  // [any, message_words(format, n)] i32
  Tensor y;              // [n] fp32
};

}  // namespace strata::ops
