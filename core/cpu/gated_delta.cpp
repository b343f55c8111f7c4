// The gated delta rule, forward. core/cpu/delta_chunk-inl.h has the method. The columns of a state do not
// meet, so how they are dealt to tasks changes no bit.

#include "core/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/gated_delta.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/delta_chunk-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {
namespace delta {
namespace {

// Some columns of one value head, in one document.
struct ForwardTask {
  Range document;
  int64_t head, key_head;
  Range columns;  // of v and y
  Tensor state;   // [key_size, columns.count], if the document continues one
};

template <typename Format>
class Forward {
 public:
  Forward(const ops::GatedDelta& op, int64_t columns, ScratchDealer& deal)
      : op_(op),
        chunk_(op.shape.key_size, columns, deal),
        state_(op.shape.key_size, columns, deal),
        y_(kChunk, columns, deal) {}

  void run(const ForwardTask& task) {
    if (task.document.count == 1) return take_one_token(task);
    const bool continues = !task.state.empty();
    const int64_t state_rows = chunk_.k.columns, chunks = divide_up(task.document.count, kChunk);
    if (continues) state_.read(task.state, state_rows);
    for (int64_t index = 0; index < chunks; ++index) {
      const Range tokens = chunk_of(task.document, index);
      const bool has_state = continues || index > 0;
      look_ahead(task, tokens, chunk_of(task.document, index + 1));
      chunk_.read_keys(op_.in, tokens, task.key_head);
      chunk_.read_queries(op_.in);
      chunk_.read_gates(op_.in, task.head);
      const int64_t rows = chunk_.rows;
      const Right state = has_state ? state_.right(state_rows) : Right{};
      if (has_state) chunk_.multiply(chunk_.q_left, state, y_, {rows, state_rows, y_.columns});
      chunk_.find_writes(part(op_.in.v, tokens, task.columns), has_state ? &state : nullptr);
      chunk_.find_scores();
      chunk_.multiply(chunk_.scores.left(rows), chunk_.u.right(rows), y_, {rows, rows, y_.columns},
                      has_state ? Kept{chunk_.from_start, 1} : Kept{});
      y_.write<Format>(part(op_.y, tokens, task.columns));
      if (continues || index + 1 < chunks) chunk_.update(state_, !has_state);
    }
    if (continues) state_.template write<Format>(task.state);
  }

 private:
  Range key_columns(const ForwardTask& task) const {
    return {task.key_head * op_.shape.key_size, op_.shape.key_size};
  }

  void look_ahead(const ForwardTask& task, Range tokens, Range next) {
    Lookahead& lookahead = chunk_.lookahead = {};
    lookahead.add(part(op_.y, tokens, task.columns));
    lookahead.add(part(op_.in.k, next, key_columns(task)));
    lookahead.add(part(op_.in.q, next, key_columns(task)));
    lookahead.add(part(op_.in.v, next, task.columns));
  }

  // A step of generation, or padding: the rule as it is stated, on the state where it lies.
  void take_one_token(const ForwardTask& task) {
    const Block &q = chunk_.q, &k = chunk_.k, &u = chunk_.u;
    q.read(part(op_.in.q, task.document, key_columns(task)), 1);
    k.read(part(op_.in.k, task.document, key_columns(task)), 1);
    u.read(part(op_.in.v, task.document, task.columns), 1);
    normalise(q, 1, 1 / std::sqrt(static_cast<float>(op_.shape.key_size)), chunk_.q_factors);
    normalise(k, 1, 1, chunk_.k_factors);
    chunk_.gates.read(op_.in, task.document, task.head);
    const Vector decay = broadcast(chunk_.gates.decay[0]), beta = broadcast(chunk_.gates.beta[0]);
    const Vector score = broadcast(dot_rows(q, k, 0));
    const Tensor state = task.state;
    for_each_vector(task.columns.count, [&](int64_t j, int64_t n) STRATA_INLINE {
      Vector by_key = zeros(), by_query = zeros();
      for (int64_t i = 0; i < state.rows; ++i) {
        const Vector cells = load(row_of<float>(state, i) + j, n);
        by_key = hn::MulAdd(broadcast(k[0][i]), cells, by_key);
        by_query = hn::MulAdd(broadcast(q[0][i]), cells, by_query);
      }
      const Vector write = beta * hn::NegMulAdd(decay, by_key, load(u[0] + j));
      store(hn::MulAdd(decay, by_query, score * write), y_[0] + j);
      for (int64_t i = 0; i < state.rows; ++i) {
        float* cells = row_of<float>(state, i) + j;
        store(hn::MulAdd(decay, load(cells, n), broadcast(k[0][i]) * write), cells, n);
      }
    });
    y_.write<Format>(part(op_.y, task.document, task.columns));
  }

  const ops::GatedDelta& op_;
  Chunk<Format> chunk_;
  Factor<Format> state_;
  Block y_;
};

int64_t floats_per_thread(const ops::GatedDelta& op) {
  return most_of_formats(op.in.v.dtype, [&]<typename Format>(Format) {
    ScratchDealer counter(nullptr);
    const Forward<Format> buffers(op, op.shape.value_size, counter);
    return counter.floats();
  });
}

// Each part of a head repeats the work on the keys, so heads are cut only for threads that would have
// nothing.
int64_t columns_per_task(const ops::GatedDelta& op, int threads) {
  int64_t long_documents = 0;
  for (int64_t i = 0; i < op.documents.count(); ++i)
    long_documents += document_of(op.documents, i).count > kChunk;
  const int64_t parts =
      long_documents > 0 ? std::max<int64_t>(1, threads / (long_documents * op.shape.value_heads)) : 1;
  return round_up(divide_up(op.shape.value_size, parts), kColumnStep);
}

void run_forward(const ops::GatedDelta& op, const Workers& workers) {
  const ops::DeltaShape& shape = op.shape;
  const int64_t width = columns_per_task(op, workers.threads()), parts = divide_up(shape.value_size, width);
  const int64_t floats = floats_per_thread(op);
  workers.for_each_task(
      op.documents.count() * shape.value_heads * parts, [&](int64_t index, int thread) HWY_ATTR {
        const int64_t document = index / parts / shape.value_heads, head = index / parts % shape.value_heads;
        const Range own = overlap({index % parts * width, width}, {0, shape.value_size});
        ForwardTask task{document_of(op.documents, document),
                         head,
                         head / (shape.value_heads / shape.key_heads),
                         {head * shape.value_size + own.first, own.count}};
        if (document == 0 && !op.state.empty())
          task.state = part(op.state, {head * shape.key_size, shape.key_size}, own);
        with_format(op.in.v.dtype, workers.bf16_products(), [&]<typename Format>(Format, auto) {
          ScratchDealer deal(workers.scratch<float>() + thread * floats);
          Forward<Format>(op, own.count, deal).run(task);
        });
      });
}

}  // namespace
}  // namespace delta

namespace {

void gated_delta(const ops::GatedDelta& op, const Workers& workers) {
  delta::run_forward(op, workers);
}

int64_t gated_delta_floats(const ops::GatedDelta& op, int threads) {
  return threads * delta::floats_per_thread(op);
}

}  // namespace
}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strata::cpu {

STRATA_DISPATCH_KERNEL(GatedDelta, gated_delta);
HWY_EXPORT(gated_delta_floats);

int64_t scratch_bytes(const ops::GatedDelta& op, int threads) {
  return HWY_DYNAMIC_DISPATCH(gated_delta_floats)(op, threads) * size_of(DType::f32);
}

}  // namespace strata::cpu
#endif
