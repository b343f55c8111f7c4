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

float dot(const float* a, const float* b, int64_t width) {
  Vector sum = zeros();
  for (int64_t i = 0; i < width; i += kLanes) sum = hn::MulAdd(load(a + i), load(b + i), sum);
  return sum_of(sum);
}

// A tile of one head's queries, as it meets the keys that it sees.
class QueryTile {
 public:
  QueryTile(const Task& task, int64_t head, int64_t first, const Buffers& buffers)
      : task_(task),
        head_(head),
        first_(first),
        count_(std::min(kQueries, task.length - first)),
        b_(buffers) {}

  void forward(const ops::Attention& op) {
    start(op);
    lookahead_.add(own(op.y));

    RunningSoftmax softmax;
    for_each_key_tile(op.shape.window, [&](const TileSpan& span) {
      softmax.absorb(b_.scores, span.keys, b_.sums, b_.head_size);
      add_to_queries(span, b_.v, b_.scores);
    });

    float* log_totals = statistics(op.statistics);
    float factors[kQueries] = {};
    for (int64_t i = 0; i < count_; ++i) {
      factors[i] = 1 / softmax.total[i];
      log_totals[i] = softmax.largest[i] + std::log(softmax.total[i]);
    }
    write_tile(b_, factors, own(op.y));
  }

  void backward(const ops::AttentionBackward& op) {
    start(op);
    for (const ConstTensor& x : {following(op.dy, head_), following(op.y, head_), ConstTensor(own(op.dq))})
      lookahead_.add(x);
    read_tile(own(op.dy), 1, b_, b_.dy, b_.dy_lanes);
    read_rows(own(op.y), 1, b_.rows);

    float log_totals[kQueries] = {}, mean_gradients[kQueries] = {};
    std::copy_n(statistics(op.statistics), count_, log_totals);
    for (int64_t i = 0; i < count_; ++i)
      mean_gradients[i] = dot(b_.dy + i * b_.width, b_.rows + i * b_.width, b_.width);

    for_each_key_tile(op.shape.window, [&](const TileSpan& span) {
      score(span, b_.v, b_.dy_lanes, b_.gradients);
      softmax_backward(log_totals, mean_gradients, span.keys, b_.scores, b_.gradients);
      add_to_keys(span, b_.scores, b_.dy, b_.dv);
      add_to_keys(span, b_.gradients, b_.q, b_.dk);
      add_to_queries(span, b_.k, b_.gradients);
    });

    float factors[kQueries];
    std::fill_n(factors, kQueries, op.shape.scale);
    write_tile(b_, factors, own(op.dq));
  }

 private:
  template <typename Byte>
  TensorView<Byte> own(const TensorView<Byte>& x) const {
    return head_of(x, task_, head_, b_.head_size).slice_rows(first_, count_);
  }

  ConstTensor following(const ConstTensor& x, int64_t head) const {
    const int64_t first = first_ + count_;
    return head_of(x, task_, head, b_.head_size).slice_rows(first, std::min(kQueries, task_.length - first));
  }

  // The logarithms of the softmax's totals, laid out as [heads, T].
  template <typename Byte>
  auto statistics(const TensorView<Byte>& all) const -> decltype(all.template as<float>()) {
    return all.template as<float>() + head_ * all.rows + task_.first_token + first_;
  }

  // Reads the queries. The task's first head also reads the keys and values, as its queries reach them.
  template <typename AttentionOp>
  void start(const AttentionOp& op) {
    read_tile(own(op.q), op.shape.scale, b_, b_.q, b_.q_lanes);
    lookahead_.add(following(op.q, head_));
    if (head_ != task_.first_head) return;
    for (const auto& [x, to] : {std::pair(op.k, b_.k), std::pair(op.v, b_.v)}) {
      read_rows(head_of(x, task_, task_.kv_head, b_.head_size).slice_rows(first_, count_), 1,
                to + first_ * b_.width);
      lookahead_.add(following(x, task_.kv_head));
    }
  }

  // Calls body(span) with masked scores in b_.scores.
  template <typename Body>
  void for_each_key_tile(int64_t window, const Body& body) {
    std::fill_n(b_.sums, b_.head_size * kQueries, 0.0F);
    const int64_t end = first_ + count_;
    for (int64_t key = window > 0 ? std::max<int64_t>(0, first_ - window + 1) : 0; key < end; key += kKeys) {
      const TileSpan span = {first_, key, std::min(kKeys, end - key)};
      score(span, b_.k, b_.q_lanes, b_.scores);
      mask(span, window, b_.scores);
      body(span);
    }
  }

  // scores = keys lanes
  void score(const TileSpan& span, const float* keys, const float* lanes, float* scores) {
    keys += span.first_key * b_.width;
    multiply({keys, b_.width, 1, lanes, scores, span.keys, kQueries, b_.head_size, false}, lookahead_);
  }

  // b_.sums += keys^T weights
  void add_to_queries(const TileSpan& span, const float* keys, const float* weights) {
    keys += span.first_key * b_.width;
    multiply({keys, 1, b_.width, weights, b_.sums, b_.head_size, kQueries, span.keys, true}, lookahead_);
  }

  // keys += weights rows
  void add_to_keys(const TileSpan& span, const float* weights, const float* rows, float* keys) {
    keys += span.first_key * b_.width;
    multiply({weights, kQueries, 1, rows, keys, span.keys, b_.width, count_, true}, lookahead_);
  }

  const Task& task_;
  int64_t head_, first_, count_;
  const Buffers& b_;
  Lookahead lookahead_;
};

template <typename AttentionOp>
Buffers buffers_for(const AttentionOp& op, const Task& task, const Workers& workers, int thread) {
  return {op.shape, task.length, std::is_same_v<AttentionOp, ops::AttentionBackward>,
          workers.scratch<float>() + thread * floats_per_thread(op)};
}

void attention(const ops::Attention& op, const Workers& workers) {
  for_each_task(op.shape, op.documents, workers, [&](const Task& task, int thread) {
    const Buffers b = buffers_for(op, task, workers, thread);
    for (int64_t head = task.first_head; head < task.end_head; ++head) {
      for (int64_t first = 0; first < task.length; first += kQueries)
        QueryTile(task, head, first, b).forward(op);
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
    const Buffers b = buffers_for(op, task, workers, thread);
    std::fill_n(b.dk, task.length * b.width, 0.0F);
    std::fill_n(b.dv, task.length * b.width, 0.0F);
    for (int64_t head = task.first_head; head < task.end_head; ++head) {
      for (int64_t first = 0; first < task.length; first += kQueries)
        QueryTile(task, head, first, b).backward(op);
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
