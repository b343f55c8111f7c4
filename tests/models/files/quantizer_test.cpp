#include "models/files/quantizer.h"

#include <cmath>

#include "core/json_fields.h"
#include "core/random.h"
#include "tests/support.h"

namespace strata {
namespace {

// The rows differ in their size, so that a weight with another's scale is far off.
void draw(const Parameter& parameter, int64_t first, std::span<float> values) {
  for (float& value : values) {
    const auto size = static_cast<float>(1 + first / parameter.row_length() % 7);
    value = size * static_cast<float>(random_uniform(1, first++) - 0.5);
  }
}

std::vector<float> decoded(const QuantizedMatrix& matrix) {
  std::vector<float> values(matrix.layout().rows * matrix.layout().columns);
  matrix.decode(0, values);
  return values;
}

TEST(Quantizer, GivesEachWeightItsNearestLevelOnAnyThreads) {
  // The last takes several reads.
  for (const auto& [rows, columns] : {std::pair{1, 1}, {3, 7}, {70, 64}, {402, 97}, {2200, 520}}) {
    const Parameter parameter = {.name = "w", .shape = {2 * rows, columns}, .matrices = 2};
    std::vector<float> source(static_cast<size_t>(rows) * columns);
    draw(parameter, std::ssize(source), source);
    const std::vector<float> values = decoded(quantize_to_nf4(parameter, 1, draw, 1));
    EXPECT_TRUE(values == decoded(quantize_to_nf4(parameter, 1, draw, 3)));
    for (size_t first = 0; first < source.size(); first += 64) {
      const std::span block = std::span(source).subspan(first, std::min<size_t>(64, source.size() - first));
      const float scale = std::abs(std::ranges::max(block, {}, [](float each) { return std::abs(each); }));
      for (size_t i = first; i < first + block.size(); ++i) {
        const float level = std::ranges::min(
            kNf4Levels, {}, [&](float each) { return std::abs(each - source[i] * (1 / scale)); });
        // The scales lie within 2 of their mean, and the map's widest step is 0.9 / 64.
        ASSERT_NEAR(values[i], level * scale, std::abs(level) * 2 * 0.9 / 64)
            << rows << " rows, weight " << i;
      }
    }
  }
}

// The levels of the scales differ in their last bits, since PyTorch computes them in fp32.
TEST(Quantizer, ChoosesTheCodesOfBitsandbytes) {
  const auto source = [](const Parameter& /*parameter*/, int64_t index, std::span<float> values) {
    for (float& value : values) {
      value =
          (static_cast<float>(index * 40503 % 4096) / 4096 - 0.5F) * static_cast<float>(1 + index / 320 % 7);
      ++index;
    }
  };
  const std::vector<float> values = decoded(quantize_to_nf4({"w", {70, 320}}, 0, source, 1));
  const Json reference = Json::read("tests/references/quantized/quantizer.json");
  const Json::Array& theirs = *member_at(reference, "weights").array();
  ASSERT_EQ(std::ssize(theirs), divide_up(70 * 320, 23));
  for (size_t i = 0; i < theirs.size(); ++i) {
    const double expected = *theirs[i].real();
    ASSERT_NEAR(values[23 * i], expected, 1e-6 * std::abs(expected)) << i;
  }
}

TEST(Quantizer, RefusesOnlyWeightsThatLieNearItsLevels) {
  const Parameter parameter = {.name = "some.weight", .shape = {64, 128}};
  const std::vector<float> levels = decoded(quantize_to_nf4(parameter, 0, draw, 1));
  const auto quantize = [&](const std::function<double(int64_t)>& weight) {
    const auto read = [&](const Parameter& /*parameter*/, int64_t index, std::span<float> values) {
      for (float& value : values) value = static_cast<float>(weight(index++));
    };
    return decoded(quantize_to_nf4(parameter, 0, read, 1));
  };
  const auto noise = [](int64_t i) { return random_uniform(2, i) - 0.5; };
  for (const double moved : {1e-4, 1e-2, 3e-2}) {
    EXPECT_TRUE(refused([&] { quantize([&](int64_t i) { return levels[i] + moved * noise(i); }); },
                        {"some.weight", "model.quantize"}));
  }
  EXPECT_NO_THROW(quantize([&](int64_t i) { return levels[i]; }));
  EXPECT_NO_THROW(quantize([&](int64_t i) { return levels[i] + noise(i); }));
  EXPECT_NO_THROW(quantize([&](int64_t i) { return kMxfp4Levels[random_bits(3, i) % 16]; }));
  EXPECT_NO_THROW(quantize([&](int64_t i) { return 1 + noise(i) / 50; }));
  for (const double outlier : {5, 10, 1000})
    EXPECT_NO_THROW(quantize([&](int64_t i) { return i % 64 == 0 ? outlier : noise(i); }));
}

TEST(Quantizer, KeepsZerosAndRefusesWhatIsNotFinite) {
  const Parameter parameter = {.name = "some.weight", .shape = {4, 64}};
  const auto all = [](float value, float last) {
    return [=](const Parameter& /*parameter*/, int64_t /*first*/, std::span<float> values) {
      std::ranges::fill(values, value);
      values.back() = last;
    };
  };
  EXPECT_EQ(decoded(quantize_to_nf4(parameter, 0, all(0, 0), 1)), std::vector<float>(256));
  for (const float bad : {NAN, -NAN, INFINITY, -INFINITY})
    EXPECT_TRUE(refused([&] { quantize_to_nf4(parameter, 0, all(1, bad), 1); }, {"some.weight", "finite"}));
}

QuantizedMatrix any_matrix(Quantization format, int64_t rows, int64_t columns) {
  if (format == Quantization::nf4) return quantize_to_nf4({"w", {rows, columns}}, 0, draw, 1);
  QuantizedMatrix matrix(format, rows, columns, DType::bf16);
  for (int64_t row = 0, count = 0; row < rows; ++row) {
    // Below 0x7f no byte makes a NaN.
    for (const std::span<uint8_t> bytes : {matrix.codes(row), matrix.scales(row)})
      std::ranges::generate(bytes, [&] { return 0x30 + random_bits(2, count++) % 0x30; });
  }
  return matrix;
}

TEST(QuantizedMatrices, DecodeAlikeHoweverRanksCutThem) {
  using enum Quantization;
  for (uint64_t seed = 0; seed < 60; ++seed) {
    const auto pick = [&](int number, int count) {
      return static_cast<int64_t>(random_bits(seed, number) % count);
    };
    const Quantization format = std::array{nf4, nf4_single, mxfp4, fp8}[seed % 4];
    const int64_t rows = 1 + pick(0, 200),
                  columns = (1 + pick(1, 12)) * (pick(2, 2) == 0 ? 64 : 1 + pick(3, 40));
    const int64_t down = 1 + pick(4, 4), across = 1 + pick(5, 4);
    const QuantizedMatrix matrix = any_matrix(format, rows, columns);
    const std::vector<float> whole = decoded(matrix);
    const RecordLayout layout =
        record_layout(format, rows, columns, divide_up(rows, down), divide_up(columns, across));
    std::vector<float> values(layout.columns);
    for (int64_t rank = 0; rank < down * across; ++rank) {
      const Range own_rows = part_of(rows, down, rank / across),
                  own = part_of(columns, across, rank % across);
      const std::vector<std::byte> record = matrix.cut(own_rows, own, layout);
      for (int64_t row = 0; row < layout.rows; ++row) {
        decode_row(layout, record.data(), row, 0, values);
        std::vector<float> expected(layout.columns);
        if (row < own_rows.count)
          std::copy_n(whole.begin() + (own_rows.first + row) * columns + own.first, own.count,
                      expected.begin());
        ASSERT_TRUE(values == expected) << "seed " << seed << ", rank " << rank << ", row " << row;
      }
    }
  }
}

TEST(QuantizedMatrices, TakeLittleMoreThanFourBitsAWeight) {
  for (const auto& [rows, columns] : {std::pair{4096, 4096}, {768, 2048}, {576, 576}}) {
    const RecordLayout layout = record_layout(Quantization::nf4, rows, columns, rows, columns);
    EXPECT_LT(8.0 * static_cast<double>(layout.bytes()) / rows / columns, 4.16);
  }
}

}  // namespace
}  // namespace strata
