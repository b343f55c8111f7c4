// The kernels that only move, add or rotate rows.

#include "core/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/elementwise.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {
namespace {

template <typename T>
void rotate_heads(T* x, int64_t columns, int64_t head_size, const float* angles, int64_t half,
                  bool backward) {
  for (T* head = x; head < x + columns; head += head_size) {
    for_each_vector(half, [&](int64_t i, int64_t n) STRATA_INLINE {
      const Vector cosine = load(angles + i, n);
      const Vector sine = load(angles + half + i, n) * broadcast(backward ? -1 : 1);
      const Vector a = load(head + i, n), b = load(head + half + i, n);
      store(hn::NegMulAdd(b, sine, a * cosine), head + i, n);
      store(hn::MulAdd(a, sine, b * cosine), head + half + i, n);
    });
  }
}

template <typename T>
void rotate_adjacent_pairs(T* x, int64_t columns, int64_t head_size, const float* angles, int64_t half,
                           bool backward) {
  for (int64_t first = 0; first < 2 * half; first += 2 * kLanes) {
    // Each element becomes itself * cosine + its neighbour * sine.
    const int64_t count = std::min(2 * kLanes, 2 * half - first);
    HWY_ALIGN float cosines[2 * kLanes] = {}, sines[2 * kLanes] = {};
    for (int64_t i = 0; i < count; ++i) {
      cosines[i] = angles[(first + i) / 2];
      sines[i] = angles[half + (first + i) / 2] * ((i % 2 == 0) == backward ? 1.0F : -1.0F);
    }
    for (T* part = x + first; part < x + columns; part += head_size) {
#if HWY_TARGET == HWY_SCALAR
      const Vector a = load(part), b = load(part + 1);
      store(hn::MulAdd(b, load(sines), a * load(cosines)), part);
      store(hn::MulAdd(a, load(sines + 1), b * load(cosines + 1)), part + 1);
#else
      for_each_vector(count, [&](int64_t i, int64_t n) STRATA_INLINE {
        const Vector v = load(part + i, n);
        store(hn::MulAdd(hn::Reverse2(kFloats, v), load(sines + i), v * load(cosines + i)), part + i, n);
      });
#endif
    }
  }
}

void rope(const ops::Rope& op, const Workers& workers) {
  with_type(op.x.dtype, [&]<typename T>(T) {
    workers.for_each_row(op.x, [&](int64_t t) {
      const float* angles = row_of<float>(op.table, op.positions.as<int32_t>()[t]);
      const auto rotate = op.adjacent ? rotate_adjacent_pairs<T> : rotate_heads<T>;
      rotate(row_of<T>(op.x, t), op.x.columns, op.head_size, angles, op.table.columns / 2, op.backward);
    });
  });
}

void repeat_heads(const ops::RepeatHeads& op, const Workers& workers) {
  with_type(op.heads.dtype, [&]<typename T>(T) {
    workers.for_each_row(op.heads, [&](int64_t t) HWY_ATTR {
      T *shared = row_of<T>(op.shared, t), *heads = row_of<T>(op.heads, t);
      if (!op.backward) {
        for (int64_t head = 0; head < op.heads.columns; head += op.head_size)
          std::copy_n(shared, op.shared.columns, heads + head);
        return;
      }
      for_each_vector(op.shared.columns, [&](int64_t i, int64_t n) STRATA_INLINE {
        Vector sum = zeros();
        for (int64_t head = 0; head < op.heads.columns; head += op.head_size)
          sum = sum + load(heads + head + i, n);
        store(sum, shared + i, n);
      });
    });
  });
}

void embedding(const ops::Embedding& op, const Workers& workers) {
  const Range held = op.held.value_or(Range{0, op.table.rows});
  with_type(op.y.dtype, [&]<typename T>(T) {
    workers.for_each_row(op.y, [&](int64_t t) HWY_ATTR {
      const int32_t id = op.ids.as<int32_t>()[t];
      T* y = row_of<T>(op.y, t);
      if (!held.holds(id)) {
        if (!op.accumulate) std::fill_n(y, op.y.columns, T{});
      } else if (op.accumulate) {
        add_to(row_of<T>(op.table, id - held.first), y, op.y.columns);
      } else {
        std::copy_n(row_of<T>(op.table, id - held.first), op.y.columns, y);
      }
    });
  });
}

// Each entry belongs to one task, which adds its tokens in order.
void embedding_backward(const ops::EmbeddingBackward& op, const Workers& workers) {
  const Range held = op.held.value_or(Range{0, op.dtable.rows});
  const int64_t tasks =
      std::min<int64_t>(workers.threads(), divide_up(op.dy.elements(), Workers::kTaskElements));
  with_type(op.dy.dtype, [&]<typename T>(T) {
    workers.for_each_task(tasks, [&](int64_t task, int) HWY_ATTR {
      for (int64_t t = 0; t < op.dy.rows; ++t) {
        const int32_t id = op.ids.as<int32_t>()[t];
        if (id == op.skipped_id || !held.holds(id) || id % tasks != task) continue;
        add_to(row_of<T>(op.dy, t), row_of<float>(op.dtable, id - held.first), op.dy.columns);
      }
    });
  });
}

// Calls visit(row, column, count) on runs that cover `x`. Long rows are cut up too, since a whole parameter
// group is one row.
template <typename Visit>
void for_each_run(const ConstTensor& x, const Workers& workers, const Visit& visit) {
  workers.for_each_range(x.elements(), 1, [&](int64_t first, int64_t end) HWY_ATTR {
    while (first < end) {
      const int64_t column = first % x.columns, count = std::min(end - first, x.columns - column);
      visit(first / x.columns, column, count);
      first += count;
    }
  });
}

void convert_matrix(const ops::Convert& op, const Workers& workers) {
  with_type(op.x.dtype, [&]<typename From>(From) {
    with_type(op.y.dtype, [&]<typename To>(To) {
      for_each_run(op.x, workers, [&](int64_t row, int64_t column, int64_t count) HWY_ATTR {
        convert(row_of<From>(op.x, row) + column, row_of<To>(op.y, row) + column, count);
      });
    });
  });
}

void add_matrix(const ops::Add& op, const Workers& workers) {
  with_type(op.x.dtype, [&]<typename T>(T) {
    for_each_run(op.x, workers, [&](int64_t row, int64_t column, int64_t count) HWY_ATTR {
      add_to(row_of<T>(op.x, row) + column, row_of<T>(op.y, row) + column, count);
    });
  });
}

void scale_matrix(const ops::Scale& op, const Workers& workers) {
  with_type(op.y.dtype, [&]<typename T>(T) {
    for_each_run(op.y, workers, [&](int64_t row, int64_t column, int64_t count) HWY_ATTR {
      const float factor =
          op.factor * (op.stored_factor.empty() ? 1 : hn::GetLane(load(op.stored_factor.as<T>(), 1)));
      T* y = row_of<T>(op.y, row) + column;
      for_each_vector(count, [&](int64_t i, int64_t n)
                                 STRATA_INLINE { store(load(y + i, n) * broadcast(factor), y + i, n); });
    });
  });
}

void column_sums(const ConstTensor& x, const Tensor& sums, bool accumulate, const Workers& workers) {
  constexpr int64_t kRowsPerSum = 64;  // summing in two levels keeps long columns accurate
  constexpr int64_t kWidest = 1024;
  const int64_t width = std::clamp<int64_t>(round_up(x.columns / workers.threads(), 64), 64, kWidest);
  with_type(x.dtype, [&]<typename T>(T) {
    workers.for_each_task(divide_up(x.columns, width), [&](int64_t task, int) HWY_ATTR {
      const int64_t first = task * width, count = std::min(width, x.columns - first);
      float* total = sums.as<float>() + first;
      if (!accumulate) std::fill_n(total, count, 0.0F);
      for (int64_t top = 0; top < x.rows; top += kRowsPerSum) {
        HWY_ALIGN float partial[kWidest] = {};
        for (int64_t t = top; t < std::min(x.rows, top + kRowsPerSum); ++t) {
          const T* row = row_of<T>(x, t) + first;
          for_each_vector(count, [&](int64_t i, int64_t n) STRATA_INLINE {
            prefetch_far(row + 2 * x.stride + i);
            store(load(partial + i) + load(row + i, n), partial + i);
          });
        }
        add_to(partial, total, count);
      }
    });
  });
}

}  // namespace
}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strata::cpu {

STRATA_DISPATCH_KERNEL(Rope, rope);
STRATA_DISPATCH_KERNEL(RepeatHeads, repeat_heads);
STRATA_DISPATCH_KERNEL(Embedding, embedding);
STRATA_DISPATCH_KERNEL(EmbeddingBackward, embedding_backward);
STRATA_DISPATCH_KERNEL(Convert, convert_matrix);
STRATA_DISPATCH_KERNEL(Add, add_matrix);
STRATA_DISPATCH_KERNEL(Scale, scale_matrix);
HWY_EXPORT(column_sums);

void run(const ops::Zero& op, const Workers& workers) {
  workers.for_each_range(op.y.extent_bytes(), 1,
                         [&](int64_t first, int64_t end) { std::memset(op.y.data + first, 0, end - first); });
}

void sum_columns(const ConstTensor& x, const Tensor& sums, bool accumulate, const Workers& workers) {
  HWY_DYNAMIC_DISPATCH(column_sums)(x, sums, accumulate, workers);
}

}  // namespace strata::cpu
#endif
