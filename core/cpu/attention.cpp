// Attention that never holds more than one tile of scores, and skips the tiles that are wholly masked.
// All sums over a document and a head are made by one thread, in order, so the results are deterministic.

#include <cmath>

#include "core/cpu/kernels.h"
#include "core/error.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/attention.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/attention_tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {
namespace {

// One document, and the query heads that share one key/value head.
struct Task {
  int64_t first_token, length;
  int64_t kv_head, first_head, end_head;
};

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

// One thread's scratch, in fp32. Heads are padded with zeros to `width`, a whole number of vectors.
struct Buffers {
  int64_t head_size, width;
  int64_t size = 0;                  // of all the buffers, in floats
  float *k, *v, *dk, *dv;            // [length, width]
  float *q, *dy, *rows;              // [kQueries, width]; q is scaled
  float *q_lanes, *dy_lanes, *sums;  // [width, kQueries]
  float *scores, *gradients;         // [kKeys, kQueries]

  Buffers(const ops::AttentionShape& shape, int64_t length, bool backward, float* memory)
      : head_size(shape.head_size), width(round_up(head_size, kLanes)) {
    const auto take = [&](std::initializer_list<float**> buffers, int64_t floats) {
      for (float** buffer : buffers) {
        *buffer = memory != nullptr ? memory + size : nullptr;
        size += round_up(floats, kCacheLineBytes / sizeof(float));
      }
    };
    take({&k, &v}, length * width);
    take({&dk, &dv}, backward ? length * width : 0);
    take({&q, &dy, &rows, &q_lanes, &dy_lanes, &sums}, kQueries * width);
    take({&scores, &gradients}, kKeys * kQueries);
  }
};

template <typename AttentionOp>
int64_t floats_per_thread(const AttentionOp& op) {
  const int64_t length = std::min(op.documents.max_length, op.q.rows);
  return Buffers(op.shape, length, std::is_same_v<AttentionOp, ops::AttentionBackward>, nullptr).size;
}

template <typename Byte>
TensorView<Byte> head_of(const TensorView<Byte>& x, const Task& task, int64_t head, int64_t head_size) {
  return x.slice_rows(task.first_token, task.length).slice_columns(head * head_size, head_size);
}

// to: [x.rows, x.columns rounded up to whole vectors]
void read_rows(const ConstTensor& x, float scale, float* to) {
  const int64_t width = round_up(x.columns, kLanes);
  with_type(x.dtype, [&]<typename T>(T) HWY_ATTR {
    for (int64_t t = 0; t < x.rows; ++t) {
      const T* row = row_of<T>(x, t);
      for_each_vector(x.columns, [&](int64_t i, int64_t n) STRATA_INLINE {
        store(load(row + i, n) * broadcast(scale), to + t * width + i);
      });
    }
  });
}

void write_rows(const float* from, const Tensor& x) {
  const int64_t width = round_up(x.columns, kLanes);
  with_type(x.dtype, [&]<typename T>(T) HWY_ATTR {
    for (int64_t t = 0; t < x.rows; ++t) convert(from + t * width, row_of<T>(x, t), x.columns);
  });
}

// Reads a tile of queries twice: as rows, and with a query in each lane.
void read_tile(const ConstTensor& x, float scale, const Buffers& b, float* rows, float* lanes) {
  read_rows(x, scale, rows);
  if (x.rows < kQueries) std::fill_n(lanes, b.head_size * kQueries, 0.0F);
  transpose(rows, b.width, x.rows, b.head_size, lanes, kQueries);
}

// Writes out b.sums, each query's multiplied by its factor.
void write_tile(const Buffers& b, const float* factors, const Tensor& x) {
  for (int64_t i = 0; i < b.head_size * kQueries; i += kLanes) {
    store(load(b.sums + i) * load(factors + i % kQueries), b.sums + i);
  }
  transpose(b.sums, kQueries, b.head_size, x.rows, b.rows, b.width);
  write_rows(b.rows, x);
}

// scores = keys [keys, width] times lanes [head_size, kQueries]
void score(const Buffers& b, const TileSpan& span, const float* keys, const float* lanes, float* scores) {
  multiply(
      {keys + span.first_key * b.width, b.width, 1, lanes, scores, span.keys, kQueries, b.head_size, false});
}

// b.sums += keys^T weights
void add_to_queries(const Buffers& b, const TileSpan& span, const float* keys, const float* weights) {
  multiply(
      {keys + span.first_key * b.width, 1, b.width, weights, b.sums, b.head_size, kQueries, span.keys, true});
}

// keys += weights rows
void add_to_keys(const Buffers& b, const TileSpan& span, const float* weights, const float* rows,
                 int64_t queries, float* keys) {
  multiply({weights, kQueries, 1, rows, keys + span.first_key * b.width, span.keys, b.width, queries, true});
}

// Calls body(span) with masked scores in b.scores, for each tile of keys that the queries see.
template <typename Body>
void for_each_key_tile(const Buffers& b, int64_t first_query, int64_t queries, int64_t window,
                       const Body& body) {
  std::fill_n(b.sums, b.head_size * kQueries, 0.0F);
  const int64_t end = first_query + queries;
  for (int64_t key = window > 0 ? std::max<int64_t>(0, first_query - window + 1) : 0; key < end;
       key += kKeys) {
    const TileSpan span = {first_query, key, std::min(kKeys, end - key)};
    score(b, span, b.k, b.q_lanes, b.scores);
    mask(span, window, b.scores);
    body(span);
  }
}

void forward_tile(const ops::Attention& op, const Task& task, int64_t head, int64_t first, const Buffers& b) {
  const int64_t queries = std::min(kQueries, task.length - first);
  const auto tile_of = [&](const auto& x) {
    return head_of(x, task, head, b.head_size).slice_rows(first, queries);
  };
  read_tile(tile_of(op.q), op.shape.scale, b, b.q, b.q_lanes);

  RunningSoftmax softmax;
  for_each_key_tile(b, first, queries, op.shape.window, [&](const TileSpan& span) {
    softmax.absorb(b.scores, span.keys, b.sums, b.head_size);
    add_to_queries(b, span, b.v, b.scores);
  });

  float factors[kQueries] = {};
  for (int64_t i = 0; i < queries; ++i) {
    factors[i] = 1 / softmax.total[i];
    op.statistics.as<float>()[head * op.q.rows + task.first_token + first + i] =
        softmax.largest[i] + std::log(softmax.total[i]);
  }
  write_tile(b, factors, tile_of(op.y));
}

void backward_tile(const ops::AttentionBackward& op, const Task& task, int64_t head, int64_t first,
                   const Buffers& b) {
  const int64_t queries = std::min(kQueries, task.length - first);
  const auto tile_of = [&](const auto& x) {
    return head_of(x, task, head, b.head_size).slice_rows(first, queries);
  };
  read_tile(tile_of(op.q), op.shape.scale, b, b.q, b.q_lanes);
  read_tile(tile_of(op.dy), 1, b, b.dy, b.dy_lanes);
  read_rows(tile_of(op.y), 1, b.rows);

  float log_totals[kQueries] = {}, mean_gradients[kQueries] = {};
  for (int64_t i = 0; i < queries; ++i) {
    log_totals[i] = op.statistics.as<float>()[head * op.q.rows + task.first_token + first + i];
    Vector sum = zeros();
    for (int64_t j = i * b.width; j < (i + 1) * b.width; j += kLanes) {
      sum = hn::MulAdd(load(b.dy + j), load(b.rows + j), sum);
    }
    mean_gradients[i] = sum_of(sum);
  }

  for_each_key_tile(b, first, queries, op.shape.window, [&](const TileSpan& span) {
    score(b, span, b.v, b.dy_lanes, b.gradients);
    softmax_backward(log_totals, mean_gradients, span.keys, b.scores, b.gradients);
    add_to_keys(b, span, b.scores, b.dy, queries, b.dv);
    add_to_keys(b, span, b.gradients, b.q, queries, b.dk);
    add_to_queries(b, span, b.k, b.gradients);
  });

  float factors[kQueries];
  std::fill_n(factors, kQueries, op.shape.scale);
  write_tile(b, factors, tile_of(op.dq));
}

template <typename AttentionOp>
Buffers read_keys(const AttentionOp& op, const Task& task, const Workers& workers, int thread) {
  const Buffers b(op.shape, task.length, std::is_same_v<AttentionOp, ops::AttentionBackward>,
                  workers.scratch<float>() + thread * floats_per_thread(op));
  read_rows(head_of(op.k, task, task.kv_head, b.head_size), 1, b.k);
  read_rows(head_of(op.v, task, task.kv_head, b.head_size), 1, b.v);
  return b;
}

// The statistics are the logarithms of the softmax's totals, laid out as [heads, T].
void attention(const ops::Attention& op, const Workers& workers) {
  for_each_task(op.shape, op.documents, workers, [&](const Task& task, int thread) {
    const Buffers b = read_keys(op, task, workers, thread);
    for (int64_t head = task.first_head; head < task.end_head; ++head) {
      for (int64_t first = 0; first < task.length; first += kQueries) forward_tile(op, task, head, first, b);
    }
  });
}

// shares: [T, heads * head_size] fp32, which this overwrites. total: [T, kv_heads * head_size].
void sum_groups(const ops::AttentionShape& shape, const Tensor& shares, const Tensor& total,
                const Workers& workers) {
  const int64_t group = shape.heads / shape.kv_heads, size = shape.head_size;
  workers.for_each_row(shares, [&](int64_t t) HWY_ATTR {
    for (int64_t kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
      float* sum = row_of<float>(shares, t) + kv_head * group * size;
      for (int64_t head = 1; head < group; ++head) add_to(sum + head * size, sum, size);
      write_rows(sum, total.slice_rows(t, 1).slice_columns(kv_head * size, size));
    }
  });
}

void attention_backward(const ops::AttentionBackward& op, const Workers& workers) {
  // A task that has only one head of a group leaves its share of dk and dv in scratch.
  const bool split = splits_groups(op.shape, op.documents.count(), workers.threads());
  Tensor dk = op.dk, dv = op.dv;
  if (split) {
    float* memory = workers.scratch<float>() + workers.threads() * floats_per_thread(op);
    dk = dv = Tensor::matrix(reinterpret_cast<std::byte*>(memory), DType::f32, op.q.rows, op.q.columns);
    dv.data += dk.extent_bytes();
  }
  for_each_task(op.shape, op.documents, workers, [&](const Task& task, int thread) {
    const Buffers b = read_keys(op, task, workers, thread);
    std::fill_n(b.dk, task.length * b.width, 0.0F);
    std::fill_n(b.dv, task.length * b.width, 0.0F);
    for (int64_t head = task.first_head; head < task.end_head; ++head) {
      for (int64_t first = 0; first < task.length; first += kQueries) backward_tile(op, task, head, first, b);
    }
    write_rows(b.dk, head_of(dk, task, split ? task.first_head : task.kv_head, b.head_size));
    write_rows(b.dv, head_of(dv, task, split ? task.first_head : task.kv_head, b.head_size));
  });
  if (split) {
    sum_groups(op.shape, dk, op.dk, workers);
    sum_groups(op.shape, dv, op.dv, workers);
  }
}

int64_t forward_floats(const ops::Attention& op, int threads) {
  return threads * floats_per_thread(op);
}

int64_t backward_floats(const ops::AttentionBackward& op, int threads) {
  return threads * floats_per_thread(op) + (splits_groups(op.shape, 1, threads) ? 2 * op.q.elements() : 0);
}

}  // namespace
}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strata::cpu {

HWY_EXPORT(attention);
HWY_EXPORT(attention_backward);
HWY_EXPORT(forward_floats);
HWY_EXPORT(backward_floats);

void run(const ops::Attention& op, const Workers& workers) {
  HWY_DYNAMIC_DISPATCH(attention)(op, workers);
}

void run(const ops::AttentionBackward& op, const Workers& workers) {
  HWY_DYNAMIC_DISPATCH(attention_backward)(op, workers);
}

int64_t scratch_bytes(const ops::Attention& op, int threads) {
  return HWY_DYNAMIC_DISPATCH(forward_floats)(op, threads) * size_of(DType::f32);
}

int64_t scratch_bytes(const ops::AttentionBackward& op, int threads) {
  return HWY_DYNAMIC_DISPATCH(backward_floats)(op, threads) * size_of(DType::f32);
}

}  // namespace strata::cpu
#endif
