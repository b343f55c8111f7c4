// AdamW with 8-bit moments, against bitsandbytes and against fp32 moments.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "core/cpu/cpu_device.h"
#include "core/cpu/kernels.h"
#include "core/dynamic8.h"
#include "core/json.h"
#include "core/random.h"

namespace strata {
namespace {

template <typename T>
Tensor vector_of(std::vector<T>& items, DType dtype) {
  return Tensor::vector(reinterpret_cast<std::byte*>(items.data()), dtype,
                        elements_in(dtype, std::ssize(items) * int64_t{sizeof(T)}));
}

ops::AdamWCoefficients coefficients_of(int step, double rate, double beta2, double weight_decay) {
  return {.one_minus_beta1 = 0.1F,
          .beta2 = static_cast<float>(beta2),
          .one_minus_beta2 = static_cast<float>(1 - beta2),
          .decay = static_cast<float>(1 - rate * weight_decay),
          .step_size = static_cast<float>(rate / (1 - std::pow(0.9, step))),
          .inverse_sqrt_correction2 = static_cast<float>(1 / std::sqrt(1 - std::pow(beta2, step))),
          .epsilon = 1e-8F};
}

struct EightBits {
  std::vector<float> weights;
  std::vector<Dynamic8Block> m{weights.size() / kDynamic8Elements}, v = m;

  void step(const ops::AdamWCoefficients& coefficients, std::vector<float> gradient) {
    cpu::Kernels(1, cpu::Bf16Products::widened)
        .run(ops::AdamW{coefficients, std::ssize(weights), 0, 0, vector_of(gradient, DType::f32),
                        vector_of(weights, DType::f32), vector_of(m, DType::dynamic8),
                        vector_of(v, DType::unsigned_dynamic8)},
             {});
  }
};

std::vector<float> numbers_in(const Json& object, std::string_view key) {
  std::vector<float> numbers;
  for (const Json& each : *object.find(key)->array())
    numbers.push_back(each.real() ? static_cast<float>(*each.real()) : static_cast<float>(*each.integer()));
  return numbers;
}

std::vector<Dynamic8Block> blocks_in(const Json& moment) {
  const std::vector<float> codes = numbers_in(moment, "codes");
  std::vector<Dynamic8Block> blocks;
  for (const float scale : numbers_in(moment, "scales")) {
    blocks.push_back({scale});
    std::copy_n(&codes[(blocks.size() - 1) * kDynamic8Elements], kDynamic8Elements, blocks.back().codes);
  }
  return blocks;
}

// See tests/references/make_adamw8_reference.py.
TEST(AdamW8, TakesTheStepOfBitsandbytes) {
  const Json reference = Json::read("tests/references/adamw8.json");
  const Json &before = *reference.find("before"), &after = *reference.find("after");
  EightBits ours = {numbers_in(before, "weights"), blocks_in(*before.find("m")),
                    blocks_in(*before.find("v"))};
  ours.step(coefficients_of(6, 0.01, 0.95, 0.1), numbers_in(reference, "gradient"));
  const std::vector<float> weights = numbers_in(after, "weights");
  for (size_t i = 0; i < weights.size(); ++i)
    ASSERT_NEAR(ours.weights[i], weights[i], 2e-7 * (std::abs(weights[i]) + 0.1)) << i;

  for (const DType dtype : {DType::dynamic8, DType::unsigned_dynamic8}) {
    const bool is_second = dtype == DType::unsigned_dynamic8;
    const char* name = is_second ? "v" : "m";
    SCOPED_TRACE(name);
    const std::vector<float> levels = numbers_in(*reference.find("levels"), name);
    for (int code = 0; code < 256; ++code)
      ASSERT_NEAR(levels_of(dtype)[code], levels[code], 3e-7 * std::abs(levels[code])) << code;
    const std::vector<Dynamic8Block> theirs = blocks_in(*after.find(name));
    const std::vector<float> nearest = numbers_in(*after.find(name), "nearest");
    for (size_t i = 0; i < nearest.size(); ++i) {
      const Dynamic8Block &own = (is_second ? ours.v : ours.m)[i / 256], &other = theirs[i / 256];
      const int code = own.codes[i % 256];
      ASSERT_NEAR(own.scale, other.scale, 3e-7 * other.scale) << i;
      ASSERT_EQ(code, std::max<float>(nearest[i], is_second ? 1 : 0)) << i;
      // The table of its encoder for CPUs has a step of 2 / 65,535.
      ASSERT_TRUE(std::abs(code - other.codes[i % 256]) <= 1 ||
                  std::abs(levels[code] - levels[other.codes[i % 256]]) < 2.0 / 65535)
          << i;
    }
    if (is_second) {
      EXPECT_GT(std::ranges::count(nearest, 0.0F), 20);  // so the exception is among the cases
    }
  }
}

// Half of a block is a frequent token's row. The other half has gradients up to a million times smaller, and
// after twenty steps none. With bitsandbytes' codes a weight there moves by hundreds of times the rate in a
// step.
TEST(AdamW8, TinyGradientsBesideLargeOnesMoveNoFurtherThanInFp32) {
  for (const double beta2 : {0.95, 0.999}) {
    EightBits narrow = {std::vector<float>(1024)};
    std::vector<float> weights(1024), m(1024), v(1024), gradient(1024);
    float longest_step = 0, longest_exact_step = 0;
    for (int step = 1; step <= 500; ++step) {
      for (int i = 0; i < 1024; ++i) {
        const double size = i % 256 < 128 ? 1 : step > 20 ? 0 : std::pow(10, (i % 256 - 255) * 6.0 / 127);
        gradient[i] = static_cast<float>(0.03 * size * (2 * random_uniform(step, i) - 1));
      }
      const std::vector<float> was = narrow.weights, exact_was = weights;
      narrow.step(coefficients_of(step, 1, beta2, 0), gradient);
      cpu::Kernels(1, cpu::Bf16Products::widened)
          .run(ops::AdamW{coefficients_of(step, 1, beta2, 0), 0, 0, 0, vector_of(gradient, DType::f32),
                          vector_of(weights, DType::f32), vector_of(m, DType::f32), vector_of(v, DType::f32)},
               {});
      for (int i = 0; i < 1024; ++i) {
        longest_step = std::max(longest_step, std::abs(narrow.weights[i] - was[i]));
        longest_exact_step = std::max(longest_exact_step, std::abs(weights[i] - exact_was[i]));
      }
    }
    EXPECT_LT(longest_step, 1.5 * longest_exact_step) << beta2;
    double way = 0, exact_way = 0;  // which a first moment that rounding keeps from decaying would lengthen
    for (int i = 128; i < 1024; i += i % 256 == 255 ? 129 : 1) {
      way += std::abs(narrow.weights[i]);
      exact_way += std::abs(weights[i]);
    }
    EXPECT_LT(way, 1.5 * exact_way) << beta2;
  }
}

// A moment is the gradient here, so this encodes numbers of every size, and those around each border.
TEST(AdamW8, EveryInstructionSetGivesTheCodesOfPlainCode) {
  std::vector<float> values;
  const auto add = [&](float value) {
    if (values.size() % kDynamic8Elements == 0) values.push_back(values.size() % 512 == 0 ? 1 : -1);
    values.push_back(value);
  };
  const std::span levels = levels_of(DType::dynamic8);
  for (int code = 0; code < 255; ++code) {
    for (int away = -8; away <= 8; ++away)
      add((levels[code] + levels[code + 1]) / 2 * (1 + 0x1p-23F * static_cast<float>(away)));
  }
  for (int i = 0; i < 20000 || values.size() % kDynamic8Elements != 0; ++i)
    add(static_cast<float>((2 * random_uniform(1, i) - 1) * std::exp2(-(i % 150) / (i % 2 + 1.0))));
  std::vector<float> squares = values;
  for (float& value : squares) value *= value;

  for (const std::string& instruction_set : cpu_instruction_sets()) {
    select_cpu_instruction_set(instruction_set);
    EightBits state = {values};
    state.step({.one_minus_beta1 = 1, .one_minus_beta2 = 1, .epsilon = 1}, values);
    for (size_t block = 0; block < state.m.size(); ++block) {
      const Dynamic8Block m = encode_block(std::span(values).subspan(256 * block).first<256>(),
                                           DType::dynamic8),
                          v = encode_block(std::span(squares).subspan(256 * block).first<256>(),
                                           DType::unsigned_dynamic8);
      EXPECT_TRUE(std::ranges::equal(state.m[block].codes, m.codes)) << instruction_set << " " << block;
      EXPECT_TRUE(std::ranges::equal(state.v[block].codes, v.codes)) << instruction_set << " " << block;
    }
  }
  select_cpu_instruction_set("");
}

}  // namespace
}  // namespace strata
