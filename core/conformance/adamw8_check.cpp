#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "core/conformance/checks.h"
#include "core/conformance/reference.h"
#include "core/dynamic8.h"
#include "core/error.h"
#include "core/random.h"

namespace strata::conformance {
namespace {

// The trial sees blocks as 32-bit words.
constexpr int64_t kBlockWords = sizeof(Dynamic8Block) / sizeof(int32_t);

Matrix words_of(const std::vector<Dynamic8Block>& blocks) {
  std::vector<int32_t> words(blocks.size() * kBlockWords);
  std::memcpy(words.data(), blocks.data(), words.size() * sizeof(int32_t));
  Matrix result(1, std::ssize(words));
  std::ranges::copy(words, result.cells.begin());
  return result;
}

std::vector<Dynamic8Block> blocks_in(const Matrix& stored) {
  const std::vector<int32_t> words(stored.cells.begin(), stored.cells.end());
  std::vector<Dynamic8Block> blocks(words.size() / kBlockWords);
  std::memcpy(blocks.data(), words.data(), words.size() * sizeof(int32_t));
  return blocks;
}

// In double precision, and straight from the definition.
std::vector<double> dynamic_map(bool is_signed) {
  std::vector<double> levels = {0, 1};
  for (int decade = 0; decade < 7; ++decade) {
    const int parts = (is_signed ? 1 : 2) << decade;
    for (int part = 0; part < parts; ++part) {
      levels.push_back((0.1 + 0.9 * (part + 0.5) / parts) * std::pow(10, decade - 6));
      if (is_signed) levels.push_back(-levels.back());
    }
  }
  std::ranges::sort(levels);
  return levels;
}

// Each scale must be its block's largest magnitude, and each code that of a nearest level, but not 0 for a
// positive second moment.
void require_nearest(const Matrix& stored, const std::vector<float>& values, DType dtype) {
  const bool is_signed = dtype == DType::dynamic8;
  const std::vector<double> levels = dynamic_map(is_signed);
  const float* value = values.data();
  for (const Dynamic8Block& block : blocks_in(stored)) {
    float scale = 0;
    for (int i = 0; i < kDynamic8Elements; ++i) scale = std::max(scale, std::abs(value[i]));
    if (block.scale != scale) throw Error("A scale is {:.9g}, but should be {:.9g}.", block.scale, scale);
    for (const int code : block.codes) {
      const double x = *value / std::max<double>(scale, std::numeric_limits<float>::min());
      const int least = !is_signed && *value > 0 ? 1 : 0;
      const double nearest = std::min(std::abs(x - levels[std::max(code - 1, least)]),
                                      std::abs(x - levels[std::min(code + 1, 255)]));
      if (code < least || std::abs(x - levels[code]) > nearest + 32 * kFp32Rounding * std::abs(x))
        throw Error("{:.9g} beside {:.9g} has the code {}, which is not the nearest.", *value, scale, code);
      ++value;
    }
  }
}

struct Moment {
  Operand words;
  DType dtype = DType::dynamic8;
  Matrix values;  // before the update

  Tensor view() const { return Tensor::vector(Tensor(words).data, dtype, values.columns); }
};

// Any codes. Block by block, the scale is a usual one, a tiny one and 0.
Moment make_moment(Trial& trial, const std::string& name, DType dtype, float scale) {
  Moment moment = {.dtype = dtype, .values = {1, trial.setting().tokens}};
  const std::vector<double> exact = dynamic_map(dtype == DType::dynamic8);
  std::vector<Dynamic8Block> blocks(trial.setting().tokens / kDynamic8Elements);
  for (int64_t i = 0; i < moment.values.columns; ++i) {
    Dynamic8Block& block = blocks[i / kDynamic8Elements];
    block.scale = scale * std::array{1.0F, 1e-37F, 0.0F}[i / kDynamic8Elements % 3];
    const uint8_t code = block.codes[i % kDynamic8Elements] = random_bits(random_key(1, name), i) & 0xff;
    const float level = levels_of(dtype)[code];
    STRATA_CHECK(std::abs(level - exact[code]) <= 4 * kFp32Rounding * std::abs(exact[code]));
    moment.values(0, i) = level * block.scale;
  }
  const Matrix words = words_of(blocks);
  moment.words = trial.contiguous_matrix(name, DType::i32, 1, words.columns,
                                         [&](int64_t index, double) { return words(0, index); });
  return moment;
}

// Between two equally near levels, all back ends must also choose alike.
void expect_encoded(Trial& trial, const Moment& moment, const std::vector<float>& values) {
  trial.expect_that(moment.words,
                    [=](const Matrix& stored) { require_nearest(stored, values, moment.dtype); });
  std::vector<Dynamic8Block> blocks;
  for (std::span rest = values; !rest.empty(); rest = rest.subspan(kDynamic8Elements))
    blocks.push_back(encode_block(rest.first<kDynamic8Elements>(), moment.dtype));
  trial.expect(moment.words.storage->name, moment.words, reference::exactly(words_of(blocks)));
}

}  // namespace

void check_adamw8(Trial& trial, const AdamWCase& c) {
  ops::AdamW op{.coefficients = {0.7F, 0.1F, 0.95F, 0.05F, 0.999F, 0.037F, 2.65F, 1e-8F},
                .decayed_elements = c.decayed_elements};
  // Eight decades within a block. Every fourth block has none at all, and every fifth only subnormal squares.
  const Fill spread = [&](int64_t index, double random) {
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    constexpr std::array kExtremes{1e30, -kInfinity, std::numeric_limits<double>::quiet_NaN(), 2e19,
                                   kInfinity};
    if (c.extremes && index % 97 == 0) return kExtremes[index / 97 % kExtremes.size()];
    const int64_t block = index / kDynamic8Elements;
    return block % 4 == 3 ? 0 : random * std::pow(10, -(index % 9) - (block % 5 == 4 ? 19 : 0));
  };
  const DType dtype = trial.setting().dtype;
  const Operand gradient = trial.token_vector("gradient", c.gradient, spread);
  const Operand master = trial.token_vector("master", DType::f32, uniform());
  const Operand working = dtype != DType::f32 ? trial.token_vector("working", dtype, poison()) : Operand{};
  const Moment m = make_moment(trial, "m", DType::dynamic8, c.first_step ? 0 : 0.1F);
  const Moment v = make_moment(trial, "v", DType::unsigned_dynamic8, c.first_step ? 0 : 0.02F);

  // The op has no tensors yet, so the reference keeps all in fp32.
  const reference::AdamWResults expected =
      reference::adamw(op, gradient.values(), master.values(), m.values, v.values);
  std::vector<float> new_m, new_v;
  for (int64_t i = 0; i < m.values.columns; ++i) {
    const double mean = expected.m(0, i).value, square = expected.v(0, i).value;
    const bool is_finite = std::isfinite(mean) && std::isfinite(square);
    new_m.push_back(is_finite ? static_cast<float>(mean) : 0);
    new_v.push_back(is_finite ? static_cast<float>(square) : 0);
  }
  if (working.storage != nullptr) trial.expect("working", working, expected.master);
  trial.expect("master", master, expected.master);
  expect_encoded(trial, m, new_m);
  expect_encoded(trial, v, new_v);
  trial.run([&] {
    op.gradient = gradient;
    op.master = master;
    op.m = m.view();
    op.v = v.view();
    op.working = working;
    return std::vector<Op>{op};
  });
}

}  // namespace strata::conformance
