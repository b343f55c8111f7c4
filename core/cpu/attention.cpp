// Attention that holds only a few tiles of scores at a time, and skips those that are wholly masked.
// All sums over a document and a head are made by one thread, in order, so the results are deterministic.

#include "core/cpu/kernels.h"
#include "core/error.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/attention.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/amx_attention-inl.h"
#include "core/cpu/vector_attention-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {
namespace {

// With few documents and key/value heads, each query head has to be a task to keep the threads busy.
bool splits_groups(const ops::AttentionShape& shape, int64_t documents, int threads) {
  return threads > 1 && shape.heads > shape.kv_heads && documents * shape.kv_heads < 4 * threads;
}

template <typename Body>
void for_each_task(const ops::AttentionShape& shape, const ops::Documents& documents, const Workers& workers,
                   const Body& body) {
  const int64_t group = shape.heads / shape.kv_heads;
  const int64_t heads = splits_groups(shape, documents.count(), workers.threads()) ? 1 : group;
  const int64_t per_document = shape.heads / heads;
  workers.for_each_task(documents.count() * per_document, [&](int64_t index, int thread) {
    const int32_t* offsets = documents.offsets.as<int32_t>() + index / per_document;
    const int64_t head = index % per_document * heads;
    STRATA_CHECK(offsets[1] - offsets[0] <= documents.max_length);
    body(Task{offsets[0], offsets[1] - offsets[0], head / group, head, head + heads}, thread);
  });
}

// Enough for any way of multiplying.
template <typename AttentionOp>
int64_t floats_per_thread(const AttentionOp& op) {
  const auto floats_of = [&]<typename Kind>(std::type_identity<Kind>, auto... format) {
    ScratchDealer counter(nullptr);
    const Kind buffers(op.shape, std::min(op.documents.max_length, op.q.rows), format...,
                       kIsBackward<AttentionOp>, counter);
    return counter.floats();
  };
  int64_t most =
      std::max(floats_of(std::type_identity<Buffers>(), 1), floats_of(std::type_identity<Buffers>(), 2));
#if HWY_TARGET == HWY_AVX3
  most = std::max(most, floats_of(std::type_identity<amx::Buffers>()));
#endif
  return most;
}

template <typename AttentionOp>
void run_task(const AttentionOp& op, const Task& task, const Workers& workers, int thread,
              const KeyGradients& result = {}) {
  const ScratchDealer scratch(workers.scratch<float>() + thread * floats_per_thread(op));
#if HWY_TARGET == HWY_AVX3
  if (op.q.dtype == DType::bf16 && workers.bf16_products() == Bf16Products::amx && op.shape.is_plain())
    return amx::AttentionTask<AttentionOp>(op, task, scratch, result).run();
#endif
  with_format(op.q.dtype, workers.bf16_products(), [&]<typename Format, typename T>(Format, T) {
    run_in_vectors<Format, T>(op, task, scratch, result);
  });
}

void attention(const ops::Attention& op, const Workers& workers) {
  for_each_task(op.shape, op.documents, workers,
                [&](const Task& task, int thread) { run_task(op, task, workers, thread); });
}

// shares: [T, heads * size] fp32, which this overwrites. total: [T, kv_heads * size].
void sum_groups(const ops::AttentionShape& shape, const Tensor& shares, const Tensor& total,
                const Workers& workers) {
  const int64_t group = shape.heads / shape.kv_heads, size = total.columns / shape.kv_heads;
  workers.for_each_row(shares, [&](int64_t t) HWY_ATTR {
    for (int64_t kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
      float* sum = row_of<float>(shares, t) + kv_head * group * size;
      for (int64_t head = 1; head < group; ++head) add_to(sum + head * size, sum, size);
      write_rows(sum, 1, total.slice_rows(t, 1).slice_columns(kv_head * size, size));
    }
  });
}

// A sink has no value, so each query adds -(the sink's probability) (dy . y) to its gradient.
template <typename T>
void sinks_backward(const ops::AttentionBackward& op, const Workers& workers) {
  const int64_t size = op.shape.value_size;
  workers.for_each_task(op.shape.heads, [&](int64_t head, int) HWY_ATTR {
    const float sink = sum_of(load(op.sinks.as<T>() + head, 1));
    float& gradient = op.dsinks.as<float>()[head];
    double sum = op.accumulate ? gradient : 0;
    for (int64_t t = 0; t < op.y.rows; ++t) {
      sum -= std::exp(sink - row_of<float>(op.log_sum_exp, t)[head]) *
             dot(row_of<T>(op.dy, t) + head * size, row_of<T>(op.y, t) + head * size, size);
    }
    gradient = static_cast<float>(sum);
  });
}

void attention_backward(const ops::AttentionBackward& op, const Workers& workers) {
  // A task that has only one head of a group leaves its share of dk and dv in scratch.
  const bool split = splits_groups(op.shape, op.documents.count(), workers.threads());
  Tensor dk = op.dk, dv = op.dv;
  if (split) {
    float* memory = workers.scratch<float>() + workers.threads() * floats_per_thread(op);
    dk = Tensor::matrix(reinterpret_cast<std::byte*>(memory), DType::f32, op.q.rows, op.q.columns);
    dv = Tensor::matrix(dk.data + dk.extent_bytes(), DType::f32, op.y.rows, op.y.columns);
  }
  for_each_task(op.shape, op.documents, workers, [&](const Task& task, int thread) {
    const int64_t head = split ? task.first_head : task.kv_head;
    run_task(op, task, workers, thread,
             {head_of(dk, task, head, op.shape.head_size), head_of(dv, task, head, op.shape.value_size)});
  });
  if (split) {
    sum_groups(op.shape, dk, op.dk, workers);
    sum_groups(op.shape, dv, op.dv, workers);
  }
  if (!op.dsinks.empty()) with_type(op.y.dtype, [&]<typename T>(T) { sinks_backward<T>(op, workers); });
}

int64_t forward_floats(const ops::Attention& op, int threads) {
  return threads * floats_per_thread(op);
}

int64_t backward_floats(const ops::AttentionBackward& op, int threads) {
  return threads * floats_per_thread(op) +
         (splits_groups(op.shape, 1, threads) ? op.q.elements() + op.y.elements() : 0);
}

}  // namespace
}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strata::cpu {

STRATA_DISPATCH_KERNEL(Attention, attention);
STRATA_DISPATCH_KERNEL(AttentionBackward, attention_backward);
HWY_EXPORT(forward_floats);
HWY_EXPORT(backward_floats);

int64_t scratch_bytes(const ops::Attention& op, int threads) {
  return HWY_DYNAMIC_DISPATCH(forward_floats)(op, threads) * size_of(DType::f32);
}

int64_t scratch_bytes(const ops::AttentionBackward& op, int threads) {
  return HWY_DYNAMIC_DISPATCH(backward_floats)(op, threads) * size_of(DType::f32);
}

}  // namespace strata::cpu
#endif
