#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

namespace strata::conformance {

// Row-major. An empty one stands for an optional operand that is left out.
template <typename T>
struct Grid {
  Grid() = default;
  Grid(int64_t rows, int64_t columns) : rows(rows), columns(columns), cells(rows * columns) {}

  bool empty() const { return cells.empty(); }
  T& operator()(int64_t row, int64_t column) { return cells[row * columns + column]; }
  const T& operator()(int64_t row, int64_t column) const { return cells[row * columns + column]; }

  int64_t rows = 0;
  int64_t columns = 0;
  std::vector<T> cells;
};

// A kernel's result is right if it is what some number within `error` of `value` rounds to in the output's
// dtype. So an error of 0 asks for the correctly rounded value, and bf16 results may be rounded only once.
struct Bounded {
  double value = 0;
  double error = 0;

  Bounded& operator+=(const Bounded& other) {
    value += other.value;
    error += other.error;
    return *this;
  }
};

using Matrix = Grid<double>;
using Expected = Grid<Bounded>;

// The largest relative error of one rounding.
constexpr double kFp32Rounding = 0x1p-24;
constexpr double kBf16Rounding = 0x1p-8;

// The error allowed to an fp32 sum, relative to the sum of its terms' magnitudes. Rounding errors add up like
// a random walk, and each term is granted a few of its own.
inline double sum_error(int64_t terms) {
  return (16 + 2 * std::sqrt(static_cast<double>(terms))) * kFp32Rounding;
}

}  // namespace strata::conformance
