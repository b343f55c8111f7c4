// One thread's piece of attention, and what the ways of computing it have in common.

#if defined(STRATA_CPU_ATTENTION_TASK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef STRATA_CPU_ATTENTION_TASK_INL_H
#undef STRATA_CPU_ATTENTION_TASK_INL_H
#else
#define STRATA_CPU_ATTENTION_TASK_INL_H
#endif

#include "core/cpu/task_memory-inl.h"
#include "core/ops.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {

// One document, and the query heads that share one key/value head.
struct Task {
  int64_t first_token, length;
  int64_t kv_head, first_head, end_head;
};

// Where a backward task writes: [length, a head] each, of either dtype.
struct KeyGradients {
  Tensor dk, dv;
};

template <typename AttentionOp>
constexpr bool kIsBackward = std::is_same_v<AttentionOp, ops::AttentionBackward>;

template <typename Byte>
TensorView<Byte> head_of(const TensorView<Byte>& x, const Task& task, int64_t head, int64_t head_size) {
  return x.slice_rows(task.first_token, task.length).slice_columns(head * head_size, head_size);
}

// Of a query that is counted from the task's first. The next query's lies `heads` further on.
template <typename AttentionOp>
auto* log_sum_exp_of(const AttentionOp& op, const Task& task, int64_t head, int64_t query) {
  return row_of<float>(op.log_sum_exp, task.first_token + query) + head;
}

template <typename T>
float dot(const T* a, const T* b, int64_t size) {
  Vector sum = zeros();
  for_each_vector(size, [&](int64_t i, int64_t n)
                            STRATA_INLINE { sum = hn::MulAdd(load(a + i, n), load(b + i, n), sum); });
  return sum_of(sum);
}

}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
