// A task of attention, in vector registers.

#include <cmath>

#include "core/cpu/attention_tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {

// Heads are padded with zeros to whole vectors: of numbers, or of the words along a head.
inline int64_t width_of(int64_t size) {
  return round_up(size, kLanes);
}
inline int64_t along_width_of(int64_t size, int64_t per_word) {
  return round_up(size / per_word, kLanes);
}

// One thread's scratch. With one number to a word, "along" and "across" are the same, and share a buffer.
struct Buffers {
  float *k_along, *v_along;     // [length, along_width]
  float *k_across, *v_across;   // [words across length, width]
  float *dk, *dv;               // [length, width]
  float *q_across, *dy_across;  // [words across kQueries, width]
  float *q_lanes, *dy_lanes;    // [words along a head, kQueries]
  float *sums, *rows;           // [width, kQueries] and its transpose
  float *scores, *gradients;    // [kKeys, kQueries]
  float* gradients_across;      // [words across kKeys, kQueries]

  Buffers(const ops::AttentionShape& shape, int64_t length, int64_t per_word, bool backward,
          ScratchDealer& take) {
    const int64_t size = std::max(shape.head_size, shape.value_size);
    const int64_t width = width_of(size), along_width = along_width_of(size, per_word);
    length = round_up(length, per_word);
    take({&k_along, &v_along}, length * along_width);
    take({&dk, &dv}, backward ? length * width : 0);
    take({&q_across, &dy_across, &q_lanes, &dy_lanes}, kQueries * width / per_word);
    take({&sums, &rows}, kQueries * width);
    take({&scores, &gradients}, kKeys * kQueries);
    k_across = k_along, v_across = v_along, gradients_across = gradients;
    if (per_word == 1) return;
    take({&k_across, &v_across}, length / per_word * width);
    take({&gradients_across}, kKeys / per_word * kQueries);
  }
};

// from: [x.rows, x.columns rounded up to whole vectors]
inline void write_rows(const float* from, float scale, const Tensor& x) {
  const int64_t width = width_of(x.columns);
  with_type(x.dtype, [&]<typename T>(T) HWY_ATTR {
    for (int64_t t = 0; t < x.rows; ++t) {
      T* row = row_of<T>(x, t);
      for_each_vector(x.columns, [&](int64_t i, int64_t n) STRATA_INLINE {
        store(load(from + t * width + i, n) * broadcast(scale), row + i, n);
      });
    }
  });
}

// Writes out b.sums, each query's multiplied by its factor.
inline void write_tile(const Buffers& b, const float* factors, const Tensor& x) {
  for (int64_t i = 0; i < x.columns * kQueries; i += kLanes) {
    store(load(b.sums + i) * load(factors + i % kQueries), b.sums + i);
  }
  transpose<Singles>(b.sums, kQueries, x.columns, x.rows, b.rows, width_of(x.columns));
  write_rows(b.rows, 1, x);
}

// A tile of one head's queries, as it meets the keys that it sees. The tensors are of T.
template <typename Format, typename T>
class QueryTile {
 public:
  QueryTile(const ops::AttentionShape& shape, const Task& task, int64_t head, int64_t first,
            const Buffers& buffers)
      : shape_(shape),
        task_(task),
        head_(head),
        first_(first),
        count_(std::min(kQueries, task.length - first)),
        b_(buffers) {}

  void run(const ops::Attention& op) {
    read_lanes(own(op.q), b_.q_lanes);
    lookahead_.add(following(op.q, head_, shape_.heads));
    read_keys(op.k, b_.k_along, nullptr);
    read_keys(op.v, nullptr, b_.v_across);
    lookahead_.add(own(op.y));

    RunningSoftmax softmax(shape_.has_sinks ? sum_of(load(op.sinks.as<T>() + head_, 1)) : -kInfinity);
    for_each_key_tile(shape_.value_size, [&](const TileSpan& span) {
      softmax.absorb<Format>(b_.scores, span.keys, last_scale(), b_.sums, shape_.value_size);
      add_to_queries(span, b_.v_across, shape_.value_size, b_.scores);
    });

    float factors[kQueries] = {};
    for (int64_t i = 0; i < count_; ++i) {
      factors[i] = 1 / softmax.total[i];
      *log_sum_exp_of(op, task_, head_, first_ + i) = softmax.largest[i] + std::log(softmax.total[i]);
    }
    write_tile(b_, factors, own(op.y));
  }

  // Adds to dk without the scale.
  void run(const ops::AttentionBackward& op) {
    const ConstTensor dy = own(op.dy), y = own(op.y);
    read_lanes(own(op.q), b_.q_lanes);
    read_across(own(op.q), b_.q_across);
    read_lanes(dy, b_.dy_lanes);
    read_across(dy, b_.dy_across);
    read_keys(op.k, b_.k_along, kPerWord > 1 ? b_.k_across : nullptr);
    read_keys(op.v, b_.v_along, nullptr);
    for (const ConstTensor& x : {op.q, op.dy, op.y}) lookahead_.add(following(x, head_, shape_.heads));
    lookahead_.add(own(op.dq));

    QueryStatistics queries;
    for (int64_t i = 0; i < count_; ++i) {
      queries.log_totals[i] = *log_sum_exp_of(op, task_, head_, first_ + i);
      queries.mean_gradients[i] = dot(row_of<T>(dy, i), row_of<T>(y, i), y.columns);
    }

    for_each_key_tile(shape_.head_size, [&](const TileSpan& span) {
      score(span, b_.v_along, shape_.value_size, b_.dy_lanes, b_.gradients);
      if (shape_.cap > 0) squash_backward(queries, span.keys, b_.scores, b_.gradients);
      softmax_backward<Format>(queries, span.keys, last_scale(), b_.scores, b_.gradients,
                               b_.gradients_across);
      add_to_keys(span, b_.scores, b_.dy_across, shape_.value_size, b_.dv);
      add_to_keys(span, b_.gradients, b_.q_across, shape_.head_size, b_.dk);
      add_to_queries(span, b_.k_across, shape_.head_size, b_.gradients_across);
    });

    float factors[kQueries];
    std::fill_n(factors, kQueries, op.shape.scale);
    write_tile(b_, factors, own(op.dq));
  }

 private:
  static constexpr int64_t kPerWord = Format::kPerWord;

  // What is still to multiply b_.scores.
  float last_scale() const { return shape_.cap > 0 ? shape_.cap : shape_.scale; }

  template <typename Byte>
  TensorView<Byte> own(const TensorView<Byte>& x) const {
    return head_of(x, task_, head_, x.columns / shape_.heads).slice_rows(first_, count_);
  }

  ConstTensor following(const ConstTensor& x, int64_t head, int64_t heads) const {
    const int64_t first = first_ + count_;
    return head_of(x, task_, head, x.columns / heads)
        .slice_rows(first, std::min(kQueries, task_.length - first));
  }

  // With a query in each lane.
  void read_lanes(const ConstTensor& x, float* to) const {
    if (count_ < kQueries) std::fill_n(to, x.columns / kPerWord * kQueries, 0.0F);
    transpose<Format>(x.as<T>(), x.stride, count_, x.columns, to, kQueries);
  }

  void read_across(const ConstTensor& x, float* to) const {
    for (int64_t t = 0; t < count_; t += kPerWord, to += width_of(x.columns)) {
      for_each_vector(x.columns, [&](int64_t i, int64_t n) STRATA_INLINE {
        store(Format::load_across(row_of<T>(x, t) + i, x.stride, count_ - t, n), to + i);
      });
    }
  }

  // A key of zeros fills the last word. It lies after every query, so it is masked.
  void read_along(const ConstTensor& x, float* to) const {
    const int64_t along_width = along_width_of(x.columns, kPerWord);
    for (int64_t t = 0; t < count_; ++t, to += along_width)
      copy_along<Format>(row_of<T>(x, t), x.columns, to);
    if (count_ % kPerWord != 0) std::fill_n(to, along_width, 0.0F);
  }

  // The task's first head reads the keys or values as its queries reach them. Either buffer is optional.
  void read_keys(const ConstTensor& all, float* along, float* across) {
    if (head_ != task_.first_head) return;
    const ConstTensor x =
        head_of(all, task_, task_.kv_head, all.columns / shape_.kv_heads).slice_rows(first_, count_);
    if (along != nullptr) read_along(x, along + first_ * along_width_of(x.columns, kPerWord));
    if (across != nullptr) read_across(x, across + first_ / kPerWord * width_of(x.columns));
    lookahead_.add(following(all, task_.kv_head, shape_.kv_heads));
  }

  // Clears b_.sums for heads of `sums_size`, and calls body(span) with masked scores in b_.scores.
  template <typename Body>
  void for_each_key_tile(int64_t sums_size, const Body& body) {
    std::fill_n(b_.sums, sums_size * kQueries, 0.0F);
    const int64_t window = shape_.window;
    const int64_t start = window > 0 ? std::max<int64_t>(0, first_ - window + 1) / kPerWord * kPerWord : 0;
    const int64_t end = round_up(first_ + count_, kPerWord);
    for (int64_t key = start; key < end; key += kKeys) {
      const TileSpan span = {first_, key, std::min(kKeys, end - key)};
      score(span, b_.k_along, shape_.head_size, b_.q_lanes, b_.scores);
      if (shape_.cap > 0) squash(b_.scores, span.keys, shape_.scale / shape_.cap);
      mask(span, window, b_.scores);
      body(span);
    }
  }

  // scores = keys lanes. In these three, `size` is that of the keys' heads.
  void score(const TileSpan& span, const float* keys, int64_t size, const float* lanes, float* scores) {
    const int64_t width = along_width_of(size, kPerWord);
    keys += span.first_key * width;
    multiply<Format>({keys, width, 1, lanes, scores, span.keys, kQueries, size / kPerWord, false},
                     lookahead_);
  }

  // b_.sums += keys^T weights, both across the keys
  void add_to_queries(const TileSpan& span, const float* keys, int64_t size, const float* weights) {
    keys += span.first_key / kPerWord * width_of(size);
    multiply<Format>({keys, 1, width_of(size), weights, b_.sums, size, kQueries, span.keys / kPerWord, true},
                     lookahead_);
  }

  // keys += weights rows, along and across the queries
  void add_to_keys(const TileSpan& span, const float* weights, const float* rows, int64_t size, float* keys) {
    keys += span.first_key * width_of(size);
    multiply<Format>(
        {weights, kQueries, 1, rows, keys, span.keys, width_of(size), divide_up(count_, kPerWord), true},
        lookahead_);
  }

  const ops::AttentionShape& shape_;
  const Task& task_;
  int64_t head_, first_, count_;
  const Buffers& b_;
  Lookahead lookahead_;
};

template <typename Format, typename T, typename AttentionOp>
void run_in_vectors(const AttentionOp& op, const Task& task, ScratchDealer scratch,
                    const KeyGradients& result) {
  const Buffers b(op.shape, task.length, Format::kPerWord, kIsBackward<AttentionOp>, scratch);
  if (kIsBackward<AttentionOp>) {
    const int64_t keys = round_up(task.length, Format::kPerWord);
    std::fill_n(b.dk, keys * width_of(op.shape.head_size), 0.0F);
    std::fill_n(b.dv, keys * width_of(op.shape.value_size), 0.0F);
  }
  for (int64_t head = task.first_head; head < task.end_head; ++head) {
    for (int64_t first = 0; first < task.length; first += kQueries)
      QueryTile<Format, T>(op.shape, task, head, first, b).run(op);
  }
  if (kIsBackward<AttentionOp>) {
    write_rows(b.dk, op.shape.scale, result.dk);
    write_rows(b.dv, 1, result.dv);
  }
}

}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
