// A task of attention, with AMX. Storing sums stalls it, above all outside the first-level cache. So scores
// pass through a few hot squares, and other sums gather several squares' products before they are stored.

#include "core/cpu/amx_softmax-inl.h"

#if HWY_TARGET == HWY_AVX3
HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE::amx {

constexpr int64_t kForwardKeys = 6 * kSide;  // at a time, for kSide queries
constexpr int64_t kBackwardSquares = 6;      // of both keys and queries, at a time
constexpr int64_t kBackwardBlock = kBackwardSquares * kSide;

// One thread's scratch. Each but the last two is [squares of tokens, squares along a head, a square].
// A factor is named for what its products sum over.
struct Buffers {
  int64_t head_squares;

  float *k_by_head, *v_by_head, *k_by_token, *v_by_token;    // left factors, of all keys
  float *q_by_head, *dy_by_head, *q_by_token, *dy_by_token;  // right factors, of the present queries

  float *dk, *dv;  // sums, with a key in each row
  float* outputs;  // sums of y or dq, with a query in each lane

  float *scores, *factors;

  Buffers(const ops::AttentionShape& shape, int64_t length, bool backward, ScratchDealer& take)
      : head_squares(divide_up(shape.head_size, kSide)) {
    const int64_t keys = divide_up(length, kSide) * head_squares;
    const int64_t queries = (backward ? kBackwardSquares : 1) * head_squares;
    take({&k_by_head, backward ? &k_by_token : &v_by_token}, keys * kSquareWords);
    take({&v_by_head}, backward ? keys * kSquareWords : 0);
    take({&dk, &dv}, backward ? keys * kSquareSums : 0);
    take({&q_by_head, &dy_by_head, &q_by_token, &dy_by_token}, queries * kSquareWords);
    take({&outputs}, queries * kSquareSums);
    take({&scores}, backward ? 2 * kSquareSums : kForwardKeys * kSide);
    take({&factors},
         backward ? kBackwardSquares * kBackwardSquares * 3 * kSquareWords : kForwardKeys * kLanes);
  }

  // The square with this token, and the i-th part of a head.
  float* words(float* buffer, int64_t token, int64_t i) const {
    return buffer + (token / kSide * head_squares + i) * kSquareWords;
  }
  float* sums(float* buffer, int64_t token, int64_t i) const {
    return buffer + (token / kSide * head_squares + i) * kSquareSums;
  }
};

// sums: [x.columns, kSide], with a row of x in each lane. Each is multiplied by its scale.
inline void write_lanes(const float* sums, const Vector (&scales)[2], const Tensor& x) {
  for (int64_t left = 0; left < x.columns; left += kSide, sums += kSquareSums) {
    for (int64_t top = 0; top < x.rows; top += kLanes) {
      const Vector scale = scales[top / kLanes];
      Vector words[kLanes];
      STRATA_UNROLL
      for (int64_t i = 0; i < kLanes; ++i) {
        const float* from = sums + 2 * i * kSide + top;
        const Vector pair[2] = {load(from) * scale, load(from + kSide) * scale};
        words[i] = Pairs::join_across(pair);
      }
      transpose_square(words);
      const __mmask32 within = first_of_side(x.columns - left);
      for (int64_t i = 0; i < std::min(kLanes, x.rows - top); ++i)
        _mm512_mask_storeu_epi16(row_of<Bf16>(x, top + i) + left, within, _mm512_castps_si512(words[i].raw));
    }
  }
}

// For shapes that are plain.
template <typename AttentionOp>
class AttentionTask {
 public:
  AttentionTask(const AttentionOp& op, const Task& task, ScratchDealer scratch, const KeyGradients& result)
      : op_(op), task_(task), result_(result), b_(op.shape, task.length, kIsBackward<AttentionOp>, scratch) {}

  void run() {
    const Session session;
    for (head_ = task_.first_head; head_ < task_.end_head; ++head_) {
      for (first_ = 0; first_ < task_.length; first_ += kQueries) {
        count_ = std::min(kQueries, task_.length - first_);
        lookahead_ = {};
        run_queries(op_);
      }
    }
    if constexpr (kIsBackward<AttentionOp>) {
      write_keys(b_.dk, op_.shape.scale, result_.dk);
      write_keys(b_.dv, 1, result_.dv);
    }
  }

 private:
  static constexpr int64_t kQueries = kIsBackward<AttentionOp> ? kBackwardBlock : kSide;

  void run_queries(const ops::Attention& op) {
    pack<false, false>(present(op.q, head_), b_.q_by_head);
    if (head_ == task_.first_head) {
      pack<true, false>(present(op.k, task_.kv_head), b_.words(b_.k_by_head, first_, 0));
      pack<true, true>(present(op.v, task_.kv_head), b_.words(b_.v_by_token, first_, 0));
    }
    lookahead_.add(present(op.y, head_));
    look_ahead({op.q});

    RunningSoftmax softmax(op.shape.scale * kLog2E);
    const int64_t start = first_seen() / kSide * kSide;
    for (int64_t key = start; key <= first_; key += kForwardKeys) {
      const int64_t squares = std::min(kForwardKeys, first_ + kSide - key) / kSide;
      for (int64_t n = 0; n < squares; ++n)
        score(b_.k_by_head, key + n * kSide, b_.q_by_head, 0, b_.scores + n * kSquareSums);
      for (int64_t n = 0; n < squares; ++n)
        mask(first_ - key - n * kSide, op.shape.window, b_.scores + n * kSquareSums);
      softmax.absorb(b_.scores, squares, b_.factors, b_.outputs, key == start ? 0 : op.shape.head_size,
                     lookahead_);
      gather(b_.sums(b_.outputs, 0, 0), key == start, [&](int64_t i) STRATA_INLINE {
        for (int64_t n = 0; n < squares; ++n)
          add_product<Streamed::left>(b_.words(b_.v_by_token, key + n * kSide, i),
                                      b_.factors + n * kSquareWords);
      });
    }
    Vector scales[2];
    softmax.finish(count_, log_sum_exp_of(op, task_, head_, first_), op.shape.heads, scales);
    write_lanes(b_.outputs, scales, present(op.y, head_));
  }

  // Adds to dk without the scale.
  void run_queries(const ops::AttentionBackward& op) {
    const ConstTensor q = present(op.q, head_), dy = present(op.dy, head_), y = present(op.y, head_);
    pack<false, false>(q, b_.q_by_head);
    pack<false, true>(q, b_.q_by_token);
    pack<false, false>(dy, b_.dy_by_head);
    pack<false, true>(dy, b_.dy_by_token);
    if (head_ == task_.first_head) {
      pack<true, false>(present(op.k, task_.kv_head), b_.words(b_.k_by_head, first_, 0));
      pack<true, true>(present(op.k, task_.kv_head), b_.words(b_.k_by_token, first_, 0));
      pack<true, false>(present(op.v, task_.kv_head), b_.words(b_.v_by_head, first_, 0));
    }
    QueryStatistics queries[kBackwardSquares];
    for (int64_t i = 0; i < count_; ++i) {
      queries[i / kSide].log_totals[i % kSide] = *log_sum_exp_of(op, task_, head_, first_ + i) * kLog2E;
      queries[i / kSide].mean_gradients[i % kSide] = dot(row_of<Bf16>(dy, i), row_of<Bf16>(y, i), y.columns);
    }
    const Tensor dq = present(op.dq, head_);
    lookahead_.add(dq);
    look_ahead({op.q, op.dy, op.y});

    const int64_t start = first_seen() / kBackwardBlock * kBackwardBlock;
    for (int64_t key = start; key <= first_; key += kBackwardBlock)
      backward_block(queries, key, key == start);

    const Vector scales[2] = {broadcast(op.shape.scale), broadcast(op.shape.scale)};
    for (int64_t query = 0; query < count_; query += kSide)
      write_lanes(b_.sums(b_.outputs, query, 0), scales,
                  dq.slice_rows(query, std::min(kSide, count_ - query)));
  }

  // Queries count from the first of the present ones.
  void backward_block(const QueryStatistics* queries, int64_t first_key, bool is_first) {
    const int64_t end_key = std::min(first_key + kBackwardBlock, first_ + count_), window = op_.shape.window;
    const auto factors_of = [&](int64_t key, int64_t query) STRATA_INLINE {
      const int64_t behind = first_ + query - key;
      const bool meet = behind >= 0 && (window == 0 || behind - kSide + 1 < window);
      auto* all = reinterpret_cast<ScoreFactors*>(b_.factors);
      return meet ? all + (key - first_key) / kSide * kBackwardSquares + query / kSide : nullptr;
    };
    for (int64_t key = first_key; key < end_key; key += kSide) {
      for (int64_t query = 0; query < count_; query += kSide) {
        ScoreFactors* factors = factors_of(key, query);
        if (factors == nullptr) continue;
        score(b_.k_by_head, key, b_.q_by_head, query, b_.scores);
        score(b_.v_by_head, key, b_.dy_by_head, query, b_.scores + kSquareSums);
        mask(first_ + query - key, window, b_.scores);
        softmax_backward(queries[query / kSide], op_.shape.scale * kLog2E, b_.scores, b_.scores + kSquareSums,
                         *factors, lookahead_);
      }
      const auto add_to_keys = [&](float* sums, auto left, float* right) STRATA_INLINE {
        gather(b_.sums(sums, key, 0), head_ == task_.first_head && key >= first_,
               [&](int64_t i) STRATA_INLINE {
                 for (int64_t query = 0; query < count_; query += kSide) {
                   if (const ScoreFactors* factors = factors_of(key, query))
                     add_product<Streamed::right>(factors->*left, b_.words(right, query, i));
                 }
               });
      };
      add_to_keys(b_.dv, &ScoreFactors::probabilities, b_.dy_by_token);
      add_to_keys(b_.dk, &ScoreFactors::gradients, b_.q_by_token);
    }
    for (int64_t query = 0; query < count_; query += kSide) {
      gather(b_.sums(b_.outputs, query, 0), is_first, [&](int64_t i) STRATA_INLINE {
        for (int64_t key = first_key; key < end_key; key += kSide) {
          if (const ScoreFactors* factors = factors_of(key, query))
            add_product<Streamed::left>(b_.words(b_.k_by_token, key, i), factors->gradients_by_key);
        }
      });
    }
  }

  HWY_INLINE void score(float* keys, int64_t key, float* queries, int64_t query, float* scores) const {
    clear_sums();
    for (int64_t i = 0; i < b_.head_squares; ++i)
      add_product<Streamed::left>(b_.words(keys, key, i), b_.words(queries, query, i));
    store_sums(scores);
  }

  // For each square of sums along a head, add_products(its number) adds to it.
  template <typename Body>
  HWY_INLINE void gather(float* sums, bool from_zero, const Body& add_products) const {
    for (int64_t i = 0; i < b_.head_squares; ++i, sums += kSquareSums) {
      from_zero ? clear_sums() : load_sums(sums);
      add_products(i);
      store_sums(sums);
    }
  }

  // The first key that any of the present queries sees.
  int64_t first_seen() const {
    return op_.shape.window > 0 ? std::max<int64_t>(0, first_ - op_.shape.window + 1) : 0;
  }

  template <typename Byte>
  TensorView<Byte> present(const TensorView<Byte>& x, int64_t head) const {
    return head_of(x, task_, head, op_.shape.head_size).slice_rows(first_, count_);
  }

  // Asks for what the next queries read, or else for where the task's results go.
  void look_ahead(std::initializer_list<ConstTensor> of_queries) {
    const int64_t first = first_ + count_ < task_.length ? first_ + count_ : 0, head = head_ + (first == 0);
    const auto add = [&](const ConstTensor& x, int64_t its_head) {
      lookahead_.add(head_of(x, task_, its_head, op_.shape.head_size)
                         .slice_rows(first, std::min(kQueries, task_.length - first)));
    };
    if (head == task_.end_head) {
      for (const Tensor& x : {result_.dk, result_.dv}) lookahead_.add(x);
      return;
    }
    for (const ConstTensor& x : of_queries) add(x, head);
    if (head == task_.first_head) {
      for (const ConstTensor& x : {op_.k, op_.v}) add(x, task_.kv_head);
    }
  }

  template <bool IsLeft, bool DepthIsRows>
  void pack(const ConstTensor& x, float* to) const {
    for (int64_t row = 0; row < x.rows; row += kSide) {
      for (int64_t i = 0; i < b_.head_squares; ++i) {
        pack_square<IsLeft, DepthIsRows>(row_of<Bf16>(x, row) + i * kSide, x.stride, x.rows - row,
                                         x.columns - i * kSide, b_.words(to, row, i));
      }
    }
  }

  void write_keys(float* sums, float scale, const Tensor& x) const {
    for (int64_t top = 0; top < x.rows; top += kSide) {
      for (int64_t i = 0; i < b_.head_squares; ++i) {
        RowCursor to(x, top, i * kSide);
        const float* from = b_.sums(sums, top, i);
        for (int64_t row = top; row < std::min(top + kSide, x.rows); ++row, from += kSide) {
          to.write_next(first_of_side(x.columns - i * kSide),
                        {load(from) * broadcast(scale), load(from + kLanes) * broadcast(scale)});
        }
      }
    }
  }

  const AttentionOp& op_;
  const Task& task_;
  const KeyGradients& result_;
  const Buffers b_;
  int64_t head_ = 0, first_ = 0, count_ = 0;  // the present queries
  Lookahead lookahead_;
};

}  // namespace strata::cpu::HWY_NAMESPACE::amx
HWY_AFTER_NAMESPACE();
#endif
