#include "tests/emulator/matmul.h"

#include <algorithm>
#include <array>
#include <vector>

#include "core/fp8_ops.h"
#include "tests/emulator/edges.h"

namespace strata::emulator {
namespace {

// Rows of d that are summed side by side, in vector registers.
constexpr int64_t kPanel = 32;

float load(const Matrix& matrix, int64_t row, int64_t column) {
  const int64_t index = row * matrix.row_step + column * matrix.column_step;
  if (is_fp8(matrix.dtype)) return decode_fp8(static_cast<uint8_t>(matrix.data[index]), matrix.dtype);
  return matrix.dtype == DType::f32 ? reinterpret_cast<const float*>(matrix.data)[index]
                                    : bf16_to_float(reinterpret_cast<const uint16_t*>(matrix.data)[index]);
}

void store(const Matrix& matrix, int64_t row, int64_t column, float value) {
  const int64_t index = row * matrix.row_step + column * matrix.column_step;
  if (matrix.dtype == DType::f32) {
    reinterpret_cast<float*>(matrix.data)[index] = value;
  } else {
    reinterpret_cast<uint16_t*>(matrix.data)[index] = float_to_bf16(value);
  }
}

// panel: [k, kPanel], column: [k]. Sums in runs, which keeps the rounding error of a long sum near a GPU's.
std::array<float, kPanel> panel_times_column(const float* panel, const float* column, int64_t k) {
  constexpr int64_t kRun = 256;
  std::array<float, kPanel> totals{};
  for (int64_t first = 0; first < k; first += kRun) {
    std::array<float, kPanel> sums{};
    for (int64_t l = first; l < std::min(k, first + kRun); ++l) {
#pragma GCC unroll 32
      for (int64_t i = 0; i < kPanel; ++i) sums[i] += panel[l * kPanel + i] * column[l];
    }
    for (int64_t i = 0; i < kPanel; ++i) totals[i] += sums[i];
  }
  return totals;
}

}  // namespace

void multiply(const Matmul& product, int64_t edge) {
  const std::vector<int64_t> rows = indices_at_edges(product.m, edge);
  const std::vector<int64_t> columns = indices_at_edges(product.n, edge);
  const int64_t k = product.k;
  std::vector<float> b(columns.size() * k);
  for (int64_t j = 0; j < std::ssize(columns); ++j) {
    for (int64_t l = 0; l < k; ++l) b[j * k + l] = load(product.b, l, columns[j]);
  }

  std::vector<float> panel(k * kPanel);
  for (int64_t first = 0; first < std::ssize(rows); first += kPanel) {
    const int64_t height = std::min(kPanel, std::ssize(rows) - first);
    for (int64_t l = 0; l < k; ++l) {
      for (int64_t i = 0; i < height; ++i) panel[l * kPanel + i] = load(product.a, rows[first + i], l);
    }
    for (int64_t j = 0; j < std::ssize(columns); ++j) {
      const auto sums = panel_times_column(panel.data(), b.data() + j * k, k);
      for (int64_t i = 0; i < height; ++i) {
        const int64_t row = rows[first + i];
        float value = product.alpha * sums[i];
        if (product.rounds_before_c) value = bf16_to_float(float_to_bf16(value));
        if (product.beta != 0) value += product.beta * load(product.c, row, columns[j]);
        if (product.bias.data != nullptr) value += load(product.bias, row, columns[j]);
        store(product.d, row, columns[j], value);
      }
    }
  }
}

}  // namespace strata::emulator
