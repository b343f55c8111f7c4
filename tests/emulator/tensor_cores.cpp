// The instructions on matrices that a warp holds. kernel.cpp has the copies to shared memory.

#include "tests/emulator/tensor_cores.h"

#include <bit>

#include "core/tensor.h"
#include "tests/emulator/kernel.h"

namespace strata::emulator {
namespace {

struct LoadOperands {
  const uint16_t* row;
  uint32_t* pairs;
};

template <bool kTransposed>
void load_for_warp(const WarpOperands& lanes) {
  const auto of = [&](int lane) { return static_cast<const LoadOperands*>(lanes[lane]); };
  for (int matrix = 0; matrix < 4; ++matrix) {
    unsigned banks = 0;  // in runs of four
    for (int row = 0; row < 8; ++row)
      banks |= 1U << (std::bit_cast<uintptr_t>(of(8 * matrix + row)->row) / 16 % 8);
    if (banks != 0xff) trap(cudaErrorLaunchFailure, "a bank conflict in ldmatrix", __FILE__, __LINE__);

    const auto element = [&](int row, int column) -> uint32_t {
      return kTransposed ? of(8 * matrix + column)->row[row] : of(8 * matrix + row)->row[column];
    };
    for (int lane = 0; lane < 32; ++lane)
      of(lane)->pairs[matrix] = element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16;
  }
}

struct ProductOperands {
  float* c[2];
  const uint32_t* a;
  uint32_t b[2];
};

// In the manual's words, `group` is groupID and `first` is threadID_in_group * 2.
void multiply_for_warp(const WarpOperands& lanes) {
  float a[16][16], b[16][8], c[16][8] = {};
  for (int lane = 0; lane < 32; ++lane) {
    const auto& own = *static_cast<const ProductOperands*>(lanes[lane]);
    const int group = lane / 4, first = lane % 4 * 2;
    for (int i = 0; i < 8; ++i)
      a[group + i / 2 % 2 * 8][first + i % 2 + i / 4 * 8] = bf16_to_float(own.a[i / 2] >> i % 2 * 16);
    for (int i = 0; i < 4; ++i)
      b[first + i % 2 + i / 2 * 8][group] = bf16_to_float(own.b[i / 2] >> i % 2 * 16);
  }
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 8; ++column) c[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    const auto& own = *static_cast<const ProductOperands*>(lanes[lane]);
    for (int i = 0; i < 4; ++i) own.c[i / 2][i % 2] += c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

}  // namespace

template <bool kTransposed>
void load_matrices(uint32_t (&pairs)[4], const void* row) {
  check_shared_pack(row, /*writes=*/false);
  LoadOperands own{static_cast<const uint16_t*>(row), pairs};
  run_in_warp(load_for_warp<kTransposed>, &own);
}

template void load_matrices<false>(uint32_t (&pairs)[4], const void* row);
template void load_matrices<true>(uint32_t (&pairs)[4], const void* row);

// NOLINTNEXTLINE(readability-non-const-parameter): multiply_for_warp writes through them
void multiply_add(float* upper, float* lower, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  ProductOperands own{{upper, lower}, a, {b0, b1}};
  run_in_warp(multiply_for_warp, &own);
}

}  // namespace strata::emulator
