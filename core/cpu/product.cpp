#include "core/cpu/product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/product.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kTileRows = kHas32Registers ? 8 : 4;
constexpr int64_t kTileVectors = 3;
constexpr int64_t kTileColumns = kTileVectors * kLanes;
constexpr int64_t kBlockDepth = 384;
constexpr int64_t kBlockColumns = 384;
constexpr int64_t kTaskRows = 512;

struct Memory {
  float b[kBlockDepth * kBlockColumns];
  float a[kBlockDepth * kTileRows];
  float sums[kTaskRows * kBlockColumns];
};

template <typename T>
void pack(const ConstTensor& x, bool depth_is_rows, int64_t first, int64_t count, int64_t k, int64_t depth,
          int64_t width, float* to) {
  if (count < width) std::fill_n(to, depth * width, 0.0F);
  if (depth_is_rows) {
    for (int64_t i = 0; i < depth; ++i) convert(row_of<T>(x, k + i) + first, to + i * width, count);
  } else {
    transpose(row_of<T>(x, first) + k, x.stride, count, depth, to, width);
  }
}

HWY_NOINLINE void multiply_tile(const float* a, const float* b, int64_t depth, float* sums) {
  Tile<kTileRows, kTileVectors> tile;
  tile.clear();
  for (int64_t k = 0; k < depth; ++k) tile.add_outer_product(a + k * kTileRows, 1, b + k * kTileColumns);
  tile.for_each([&](Vector& sum, int64_t row, int64_t column) STRATA_INLINE {
    store(sum + load(sums + row * kBlockColumns + column), sums + row * kBlockColumns + column);
  });
}

void multiply_packed(const Product& p, const Workers& workers) {
  const int64_t across = divide_up(p.c.columns, kBlockColumns);
  workers.for_each_task(across * divide_up(p.c.rows, kTaskRows), [&](int64_t task, int thread) HWY_ATTR {
    Memory& memory = workers.scratch<Memory>()[thread];
    const int64_t top = task / across * kTaskRows, rows = std::min(kTaskRows, p.c.rows - top);
    const int64_t left = task % across * kBlockColumns, columns = std::min(kBlockColumns, p.c.columns - left);
    std::fill_n(memory.sums, round_up(rows, kTileRows) * kBlockColumns, 0.0F);
    with_type(p.a.dtype, [&]<typename T>(T) {
      for (int64_t k = 0; k < p.depth(); k += kBlockDepth) {
        const int64_t depth = std::min(kBlockDepth, p.depth() - k);
        for (int64_t j = 0; j < columns; j += kTileColumns) {
          pack<T>(p.b, !p.b_transposed, left + j, std::min(kTileColumns, columns - j), k, depth, kTileColumns,
                  memory.b + j * depth);
        }
        for (int64_t i = 0; i < rows; i += kTileRows) {
          pack<T>(p.a, p.a_transposed, top + i, std::min(kTileRows, rows - i), k, depth, kTileRows, memory.a);
          for (int64_t j = 0; j < columns; j += kTileColumns) {
            multiply_tile(memory.a, memory.b + j * depth, depth, memory.sums + i * kBlockColumns + j);
          }
        }
      }
    });
    with_type(p.c.dtype, [&]<typename T>(T) HWY_ATTR {
      for (int64_t i = 0; i < rows; ++i) {
        float* sums = memory.sums + i * kBlockColumns;
        if (!p.bias.empty()) add_to(p.bias.as<T>() + left, sums, columns);
        if (!p.addend.empty()) add_to(row_of<T>(p.addend, top + i) + left, sums, columns);
        convert(sums, row_of<T>(p.c, top + i) + left, columns);
      }
    });
  });
}

int64_t thread_bytes(DType) {
  return sizeof(Memory);
}

}  // namespace
}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strata::cpu {

HWY_EXPORT(multiply_packed);
HWY_EXPORT(thread_bytes);

void multiply(const Product& product, const Workers& workers) {
  HWY_DYNAMIC_DISPATCH(multiply_packed)(product, workers);
}

int64_t product_scratch_bytes(DType result, int threads) {
  return threads * HWY_DYNAMIC_DISPATCH(thread_bytes)(result);
}

}  // namespace strata::cpu
#endif
