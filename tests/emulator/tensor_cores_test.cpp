#include "core/tensor.h"
#include "tests/emulator/fixture.h"

namespace strata::emulator {
namespace {

class TensorCores : public EmulatorTest {
 protected:
  // Element i of a row, where each float holds two bf16.
  static uint16_t& half(const Output& x, int64_t row, int64_t i) {
    return reinterpret_cast<uint16_t*>(&at(x, row, 0))[i];
  }

  // [32, 4], whose bf16 elements have the bits 0, 1, 2, ...
  Output numbered_rows() {
    const Output rows = fresh(32, 4);
    for (int i = 0; i < 256; ++i) half(rows, i / 8, i % 8) = i;
    return rows;
  }
};

// The emulator follows the formulas of PTX's manual. These are the strides that CUTLASS gives the same
// instruction, from a lane and one of its values to a column-major index.
TEST_F(TensorCores, ProductsHaveTheLayoutsThatCutlassStates) {
  const auto a_index = [](int lane, int i) {
    return lane % 4 * 32 + lane / 4 + i % 2 * 16 + i / 2 % 2 * 8 + i / 4 * 128;
  };
  const auto b_index = [](int lane, int i) { return lane % 4 * 16 + lane / 4 + i % 2 * 8 + i / 2 * 64; };
  const auto a_value = [](int index) { return static_cast<float>(index * 7 % 23); };  // [m, k]
  const auto b_value = [](int index) { return static_cast<float>(index * 5 % 19); };  // [n, k]
  const Output factors = fresh(32, 6), c = counting(32, 4);
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 8; ++i) half(factors, lane, i) = float_to_bf16(a_value(a_index(lane, i)));
    for (int i = 0; i < 4; ++i) half(factors, lane, 8 + i) = float_to_bf16(b_value(b_index(lane, i)));
  }
  ASSERT_EQ(error_of([&] { multiply_once(stream_, input(factors), c); }), "");
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const int m = a_index(lane, i) % 16, n = a_index(lane, i) / 16;
      auto expected = static_cast<float>(4 * lane + i);
      for (int k = 0; k < 16; ++k) expected += a_value(m + 16 * k) * b_value(n + 8 * k);
      ASSERT_EQ(at(c, lane, i), expected);
    }
  }
}

TEST_F(TensorCores, MatricesAreDealtToLanesByRowsOrByColumns) {
  const Output rows = numbered_rows(), y = fresh(32, 8);
  ASSERT_EQ(error_of([&] { load_through_shared(stream_, input(rows), y, Flaw::none); }), "");
  // Lane 13 has elements 2 and 3 of row 3, or rows 2 and 3 of column 3. These are of the third matrix.
  EXPECT_EQ(half(y, 13, 4), 128 + 3 * 8 + 2);
  EXPECT_EQ(half(y, 13, 5), 128 + 3 * 8 + 3);
  EXPECT_EQ(half(y, 13, 8 + 4), 128 + 2 * 8 + 3);
  EXPECT_EQ(half(y, 13, 8 + 5), 128 + 3 * 8 + 3);
  EXPECT_EQ(half(y, 31, 7), 0);  // the last row is absent
}

TEST_F(TensorCores, FlawsAreCaught) {
  const Output rows = numbered_rows(), y = fresh(32, 8);
  for (const auto& [flaw, message] : {std::pair{Flaw::no_barrier_after_copy, "missing barrier"},
                                      {Flaw::copy_not_awaited, "copies in flight"},
                                      {Flaw::group_still_pending, "copies in flight"},
                                      {Flaw::bank_conflict, "bank conflict"},
                                      {Flaw::too_little_shared, "outside shared memory"},
                                      {Flaw::shared_not_granted, "was granted 49152"},
                                      {Flaw::too_much_shared, "GeForce"}}) {
    EXPECT_TRUE(mentions(error_of([&, flaw = flaw] { load_through_shared(stream_, input(rows), y, flaw); }),
                         {message}));
  }
}

}  // namespace
}  // namespace strata::emulator
