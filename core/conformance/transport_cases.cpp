// The reference for compressed messages, their checks and their cases. Every back end must give these bits.

#include "core/conformance/transport_cases.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "core/conformance/trial.h"
#include "core/message_format.h"
#include "core/stochastic_rounding.h"

namespace strata::conformance {
namespace {

struct MessageCase {
  int64_t elements = 0;
  int64_t terms = 0;
  int64_t messages = 1;
  bool has_x = true;  // in SumCompressed
  bool in_place = false;
  bool extremes = false;
  int64_t first_element = 0;
};

constexpr uint32_t kMessageSeed = 0x9e3779b9;

// Blocks of every size, some of them zero. With extremes: values that are not finite, denormal, huge, and on
// both sides of the largest that a scale holds.
Fill gradients_of(const MessageCase& c) {
  return [=](int64_t index, double random) {
    using Limits = std::numeric_limits<double>;
    constexpr std::array kScales{1.0, 1e-3, 0.0, 1e-12, 300.0, 1e-38, 0.1};
    constexpr std::array kExtremes{Limits::infinity(),
                                   Limits::quiet_NaN(),
                                   -Limits::infinity(),
                                   1e-44,
                                   1e37,
                                   127.0 * 8,
                                   -0x1.fc0002p9,
                                   -0.0};
    if (c.extremes && index % 19 == 0) return kExtremes[index / 19 % kExtremes.size()];
    return random * kScales[index / kMessageBlock % kScales.size()];
  };
}

std::vector<float> sum_in_fp32(int64_t elements, std::initializer_list<Operand> operands) {
  std::vector<float> sums(elements);
  for (const Operand& operand : operands) {
    if (operand.storage == nullptr) continue;
    const Matrix values = operand.values();
    for (size_t cell = 0; cell < values.cells.size(); ++cell)
      sums[cell % elements] += static_cast<float>(values.cells[cell]);
  }
  return sums;
}

// The message's words, with zeros as its padding, and what they stand for.
struct Message {
  std::vector<int32_t> words;
  std::vector<double> values;
};

Message reference_message(Transport format, const std::vector<float>& values, int64_t first_element) {
  const int64_t count = std::ssize(values);
  Message message = {std::vector<int32_t>(message_words(format, count)), std::vector<double>(count)};
  auto* bytes = reinterpret_cast<uint8_t*>(message.words.data());
  for (int64_t i = 0; format == Transport::bf16 && i < count; ++i) {
    const uint16_t rounded = float_to_bf16(values[i]);
    std::memcpy(bytes + 2 * i, &rounded, sizeof rounded);
    message.values[i] = bf16_to_float(rounded);
  }
  for (int64_t first = 0; format == Transport::int8 && first < count; first += kMessageBlock) {
    int power = -126;
    for (int64_t i = first; i < first + kMessageBlock; ++i) {
      while (std::isfinite(values[i]) && std::abs(values[i]) > std::ldexp(127.0, power)) ++power;
    }
    bytes[count + first / kMessageBlock] = power + 127;
    for (int64_t i = first; i < first + kMessageBlock; ++i) {
      const double steps = std::trunc(std::ldexp(double{values[i]}, 23 - power)) * 0x1p-23;
      const double noise = (rounding_bits(kMessageSeed, first_element + i) >> 9) * 0x1p-23;
      const bool is_finite = std::isfinite(values[i]);
      bytes[i] = static_cast<int8_t>(is_finite ? std::floor(steps + noise) : -128);
      message.values[i] = is_finite ? std::ldexp(std::floor(steps + noise), power) : NAN;
    }
  }
  return message;
}

template <typename T>
Expected exactly_these(const std::vector<T>& values) {
  Expected expected(1, std::ssize(values));
  for (size_t i = 0; i < values.size(); ++i) expected.cells[i].value = values[i];
  return expected;
}

Operand terms_of(Trial& trial, const MessageCase& c) {
  return c.terms == 0 ? Operand() : trial.matrix("terms", DType::f32, c.terms, c.elements, gradients_of({}));
}

void check_compress(Trial& trial, Transport format, const MessageCase& c) {
  const Operand x = trial.matrix("x", DType::f32, 1, c.elements, gradients_of(c)), terms = terms_of(trial, c);
  const Operand message =
      trial.matrix("message", DType::i32, 1, message_words(format, c.elements), uniform(0));
  const std::vector<int32_t> words =
      reference_message(format, sum_in_fp32(c.elements, {x, terms}), c.first_element).words;
  trial.expect("message", message, exactly_these(words));
  trial.run([&] {
    return std::vector<Op>{ops::Compress{format, x, terms, message, kMessageSeed, c.first_element}};
  });
}

void check_sum_compressed(Trial& trial, Transport format, const MessageCase& c) {
  const Operand x = c.has_x ? trial.matrix("x", DType::f32, 1, c.elements, gradients_of({})) : Operand();
  const Operand terms = terms_of(trial, c);
  const Operand y = c.in_place ? x : trial.matrix("y", DType::f32, 1, c.elements, poison());
  std::vector<float> sums = sum_in_fp32(c.elements, {x, terms}), sent(c.elements);
  std::vector<int32_t> words;
  for (int64_t row = 0; row < c.messages; ++row) {
    for (int64_t i = 0; i < c.elements; ++i)
      sent[i] = static_cast<float>(gradients_of(c)(row * c.elements + i, 2 * random_uniform(row, i) - 1));
    const Message message = reference_message(format, sent, 0);
    words.insert(words.end(), message.words.begin(), message.words.end());
    for (int64_t i = 0; i < c.elements; ++i) sums[i] += static_cast<float>(message.values[i]);
  }
  const Operand messages = trial.matrix("messages", DType::i32, c.messages, message_words(format, c.elements),
                                        [&](int64_t index, double) { return words[index]; });
  trial.expect("y", y, exactly_these(sums));
  trial.run([&] { return std::vector<Op>{ops::SumCompressed{format, x, terms, messages, y}}; });
}

}  // namespace

std::vector<Case> transport_cases(Depth depth) {
  std::vector<Case> cases;
  const auto add = [&](std::string_view label, Layout layout, const MessageCase& c) {
    for (const Transport format : {Transport::bf16, Transport::int8}) {
      for (const auto& [op, check] :
           {std::pair("compress", &check_compress), {"sum_compressed", &check_sum_compressed}}) {
        std::string name = fmt::format("{}_{}_{}", op, label, name_of(format));
        const uint64_t seed = random_key(0, name);
        cases.push_back({std::move(name), Remedy::none, [=, check = check](Device& device) {
                           Trial trial(device, {.layout = layout}, seed);
                           check(trial, format, c);
                         }});
      }
    }
  };
  add("terms", Layout::strided, {.elements = 1072, .terms = 2, .messages = 3, .in_place = true});
  if (depth == Depth::quick) return cases;
  add("one_block", Layout::dense, {.elements = 16, .has_x = false});
  add("extremes", Layout::dense, {.elements = 2448, .messages = 2, .extremes = true});
  add("long", Layout::dense, {.elements = 66576, .terms = 1, .first_element = (int64_t{1} << 32) - 4096});
  return cases;
}

}  // namespace strata::conformance
