// The gated delta rule, backward, in the terms of core/cpu/delta_chunk-inl.h.
//
// A task is a document and the value heads of one key head, so each sum is made by one thread, in order. It
// first goes forward, and saves each chunk's U and last state. It then takes the chunks from the last, with
// dS the gradient of the state at a chunk's end:
//
//   dU = (D * (Q K^T))^T dY + to_end * (K dS) + L^T dU          dV = beta * dU
//   dQK = D * (dY U^T)                                          dKK = -D * (dV U^T) below the diagonal
//   dQ = from_start * (dY S^T) + dQK K
//   dK = to_end * (U dS^T) - from_start * (dV S^T) + dQK^T Q + (dKK + dKK^T) K
//   dS = (the whole chunk's decay) dS + Q^T (from_start * dY) - K^T (from_start * dV)
//
// The gradient of a token's log decay is the sum over all paths that pass that token, so nothing in it
// cancels.

#include "core/cpu/kernels.h"
#include "core/error.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/gated_delta_backward.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/delta_chunk-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {
namespace delta {
namespace {

struct BackwardTask {
  Range document;
  int64_t key_head;
  float* saved;   // saved_floats() for each chunk but the last
  float* shares;  // [2, value_heads]: the document's da_log and ddt_bias
};

// Where the paths through a chunk begin or end, by their share of the loss's gradient.
struct Paths {
  float from_state[kChunk] = {};  // from the state before the chunk to each token
  float to_state[kChunk] = {};    // from each token to the state after it
  float through = 0;              // from the one state to the other
  float among_tokens[kChunk];     // from any token before this one, to this one or any later
};

void set_element(const Tensor& x, int64_t row, int64_t column, float value) {
  if (x.dtype == DType::bf16) {
    row_of<Bf16>(x, row)[column] = float_to_bf16(value);
  } else {
    row_of<float>(x, row)[column] = value;
  }
}

// Turns the gradient of the rows that `normalise` left in x into that of the rows that it was given.
void normalise_backward(const Block& x, int64_t rows, float squared_length, const float* factors,
                        const Block& dx) {
  for (int64_t row = 0; row < rows; ++row) {
    const Vector along = broadcast(dot_rows(x, dx, row) / squared_length), factor = broadcast(factors[row]);
    const float* unit = x[row];
    float* gradient = dx[row];
    for (int64_t i = 0, end = x.columns; i < end; i += kLanes)
      store(factor * hn::NegMulAdd(along, load(unit + i), load(gradient + i)), gradient + i);
  }
}

template <typename Format>
class Backward {
 public:
  Backward(const ops::GatedDeltaBackward& op, ScratchDealer& deal)
      : op_(op),
        group_(op.shape.value_heads / op.shape.key_heads),
        chunk_(op.shape.key_size, op.shape.value_size, deal),
        state_(op.shape.key_size, op.shape.value_size, deal),
        dy_(kChunk, op.shape.value_size, deal),
        du_(kChunk, op.shape.value_size, deal),
        dqk_(kChunk, kChunk, deal),
        dkk_(kChunk, kChunk, deal),
        dy_by_u_(kChunk, kChunk, deal),
        dv_by_u_(kChunk, kChunk, deal),
        dq_(kChunk, op.shape.key_size, deal),
        dk_(kChunk, op.shape.key_size, deal),
        term_(kChunk, op.shape.key_size, deal) {
    deal({&states_}, group_ * state_rows() * state_.stride);
  }

  int64_t saved_floats() const { return group_ * floats_per_head(); }

  void run(const BackwardTask& task) {
    task_ = task;
    chunks_ = divide_up(task.document.count, kChunk);
    for (int64_t index = 0; index + 1 < chunks_; ++index) save_chunk(index);
    for (int64_t index = chunks_ - 1; index >= 0; --index) take_chunk(index);
  }

 private:
  int64_t state_rows() const { return chunk_.k.columns; }
  int64_t floats_per_head() const { return state_.turned_floats() + kChunk * chunk_.u.stride; }
  float* saved_state(int64_t index) const {
    return task_.saved + index * saved_floats() + member_ * floats_per_head();
  }
  float* saved_writes(int64_t index) const { return saved_state(index) + state_.turned_floats(); }

  int64_t head() const { return task_.key_head * group_ + member_; }
  Range key_columns() const { return {task_.key_head * op_.shape.key_size, op_.shape.key_size}; }
  Range value_columns() const { return {head() * op_.shape.value_size, op_.shape.value_size}; }

  // Each value head has one matrix, which holds its state on the way forward and dS on the way back.
  void select_head(int64_t member) {
    member_ = member;
    state_.data = states_ + member * state_rows() * state_.stride;
    chunk_.read_gates(op_.in, head());
  }

  void find_writes(int64_t index) {
    const Right state = index > 0 ? state_.right(state_rows()) : Right{};
    chunk_.find_writes(part(op_.in.v, chunk_.tokens, value_columns()), index > 0 ? &state : nullptr);
  }

  void save_chunk(int64_t index) {
    const Range next = chunk_of(task_.document, index + 1);
    chunk_.read_keys(op_.in, chunk_of(task_.document, index), task_.key_head);
    for (int64_t member = 0; member < group_; ++member) {
      select_head(member);
      Lookahead& lookahead = chunk_.lookahead = {};
      if (member == 0) lookahead.add(part(op_.in.k, next, key_columns()));
      lookahead.add(part(op_.in.v, next, value_columns()));
      find_writes(index);
      std::copy_n(chunk_.u.data, kChunk * chunk_.u.stride, saved_writes(index));
      chunk_.update(state_, index == 0);
      state_.turned(state_rows(), saved_state(index));
    }
  }

  void look_back(int64_t index) {
    const Range tokens = chunk_.tokens, earlier = chunk_of(task_.document, index - 1);
    Lookahead& lookahead = chunk_.lookahead = {};
    lookahead.add(part(op_.dv, tokens, value_columns()));
    lookahead.add(part(op_.dy, earlier, value_columns()));
    if (member_ + 1 < group_) return;
    lookahead.add(part(op_.dq, tokens, key_columns()));
    lookahead.add(part(op_.dk, tokens, key_columns()));
    lookahead.add(part(op_.in.k, earlier, key_columns()));
    lookahead.add(part(op_.in.q, earlier, key_columns()));
  }

  void take_chunk(int64_t index) {
    chunk_.read_keys(op_.in, chunk_of(task_.document, index), task_.key_head);
    chunk_.read_queries(op_.in);
    const int64_t rows = chunk_.rows;
    q_right_ = chunk_.q.right(rows);
    for (const Block* sum : std::initializer_list<const Block*>{&dq_, &dk_, &dqk_, &dkk_}) sum->clear(rows);
    for (int64_t member = 0; member < group_; ++member) {
      select_head(member);
      look_back(index);
      const bool is_last = index + 1 == chunks_;
      if (is_last) {
        find_writes(index);
      } else {
        std::copy_n(saved_writes(index), kChunk * chunk_.u.stride, chunk_.u.data);
      }
      Paths paths;
      values_backward(is_last, paths);
      scores_backward(paths);
      states_backward(index, is_last, paths);
      decays_backward(paths);
    }
    keys_backward();
  }

  // Writes dv and db, and leaves dV in du_.
  void values_backward(bool is_last, Paths& paths) {
    const int64_t rows = chunk_.rows;
    const Range tokens = chunk_.tokens;
    dy_.read(part(op_.dy, tokens, value_columns()), rows);
    if (!is_last) {
      chunk_.multiply(chunk_.k_left, state_.right(state_rows()), du_, {rows, state_rows(), du_.columns});
      for (int64_t t = 0; t < rows; ++t) paths.to_state[t] = chunk_.to_end()[t] * dot_rows(chunk_.u, du_, t);
    }
    chunk_.find_scores();
    chunk_.multiply(chunk_.scores.right(rows).transposed(), dy_.right(rows), du_, {rows, rows, du_.columns},
                    is_last ? Kept{} : Kept{chunk_.to_end(), 1});
    substitute(chunk_.lower, true, du_, rows);
    for (int64_t t = 0; t < tokens.count; ++t)
      set_element(op_.db, tokens.first + t, head(), (1 - chunk_.gates.beta[t]) * dot_rows(chunk_.u, du_, t));
    scale_rows(du_, rows, chunk_.gates.beta);
    du_.template write<Format>(part(op_.dv, tokens, value_columns()));
  }

  // Adds the head's share to dQK and dKK.
  void scores_backward(Paths& paths) {
    const int64_t rows = chunk_.rows;
    const Right writes = chunk_.u.turned(rows);
    chunk_.multiply(dy_.left(rows), writes, dy_by_u_, {rows, dy_.columns, rows});
    chunk_.multiply(du_.left(rows), writes, dv_by_u_, {rows, dy_.columns, rows});
    HWY_ALIGN float leaving[kChunk] = {};  // each token, for token t or a later one
    for (int64_t t = rows - 1; t >= 0; --t) {
      Vector passing = zeros();
      for (int64_t j = 0; j <= t; j += kLanes) {
        const auto earlier = hn::FirstN(kFloats, std::min(t - j, kLanes));
        const Vector decay = load(chunk_.decays[t] + j), dqk = decay * load(dy_by_u_[t] + j);
        const Vector dkk = hn::IfThenElseZero(earlier, hn::Neg(decay) * load(dv_by_u_[t] + j));
        store(load(dqk_[t] + j) + dqk, dqk_[t] + j);
        store(load(dkk_[t] + j) + dkk, dkk_[t] + j);
        const Vector sum = hn::MulAdd(dqk, load(chunk_.qk[t] + j),
                                      hn::MulAdd(dkk, load(chunk_.kk[t] + j), load(leaving + j)));
        store(sum, leaving + j);
        passing = passing + hn::IfThenElseZero(earlier, sum);
      }
      paths.among_tokens[t] = sum_of(passing);
    }
  }

  // Adds what passes through either state to dQ and dK, and takes dS to the start of the chunk.
  void states_backward(int64_t index, bool is_last, Paths& paths) {
    const int64_t rows = chunk_.rows, values = dy_.columns;
    const Sizes by_state = {rows, values, state_rows()}, by_tokens = {state_rows(), rows, values};
    const Right dstate = is_last ? Right{} : state_.turned(state_rows());
    if (!is_last) {
      scale_rows(chunk_.u, rows, chunk_.to_end());
      chunk_.multiply(chunk_.u.left(rows), dstate, dk_, by_state, kAdded);
    }
    if (index == 0) return;

    const Right state = state_.turned_at(saved_state(index - 1));
    scale_rows(dy_, rows, chunk_.from_start);
    scale_rows(du_, rows, chunk_.from_start, -1);
    const auto read_backward = [&](const Factor<Format>& gradient, const Block& reader, const Block& sum)
                                   HWY_ATTR {
                                     chunk_.multiply(gradient.left(rows), state, term_, by_state);
                                     for (int64_t t = 0; t < rows; ++t) {
                                       paths.from_state[t] += dot_rows(reader, term_, t);
                                       add_to(term_[t], sum[t], sum.columns);
                                     }
                                   };
    read_backward(dy_, chunk_.q, dq_);
    read_backward(du_, chunk_.k, dk_);
    if (!is_last) {
      Vector sum = zeros();
      for (int64_t i = 0; i < values / Format::kPerWord; ++i)
        sum = sum + multiply_rows<Format>(state.words + i * state.stride, dstate.words + i * dstate.stride,
                                          state_rows());
      paths.through = chunk_.from_start[rows - 1] * sum_of(sum);
    }
    chunk_.multiply(q_right_.transposed(), dy_.right(rows), state_, by_tokens,
                    is_last ? Kept{} : chunk_.whole_decay());
    chunk_.multiply(chunk_.k_right.transposed(), du_.right(rows), state_, by_tokens, kAdded);
  }

  void decays_backward(Paths& paths) const {
    const Range tokens = chunk_.tokens;
    for (int64_t t = tokens.count - 1; t > 0; --t) paths.from_state[t - 1] += paths.from_state[t];
    float to_state = paths.through, da_log = 0, ddt_bias = 0;
    for (int64_t t = 0; t < tokens.count; ++t) {
      const float dg = paths.from_state[t] + paths.among_tokens[t] + to_state,
                  da = dg * chunk_.gates.g_slope[t];
      to_state += paths.to_state[t];
      set_element(op_.da, tokens.first + t, head(), da);
      da_log += dg * chunk_.gates.g[t];
      ddt_bias += da;
    }
    task_.shares[head()] += da_log;
    task_.shares[op_.shape.value_heads + head()] += ddt_bias;
  }

  void keys_backward() {
    const int64_t rows = chunk_.rows;
    const Sizes sizes = {rows, rows, state_rows()};
    for (int64_t t = 0; t < rows; ++t) {
      for (int64_t s = 0; s < t; ++s) dkk_[s][t] = dkk_[t][s];
    }
    chunk_.multiply(dqk_.left(rows), chunk_.k_right, dq_, sizes, kAdded);
    chunk_.multiply(dqk_.right(rows).transposed(), q_right_, dk_, sizes, kAdded);
    chunk_.multiply(dkk_.left(rows), chunk_.k_right, dk_, sizes, kAdded);
    normalise_backward(chunk_.q, rows, 1 / static_cast<float>(op_.shape.key_size), chunk_.q_factors, dq_);
    normalise_backward(chunk_.k, rows, 1, chunk_.k_factors, dk_);
    dq_.write<Format>(part(op_.dq, chunk_.tokens, key_columns()));
    dk_.write<Format>(part(op_.dk, chunk_.tokens, key_columns()));
  }

  const ops::GatedDeltaBackward& op_;
  int64_t group_;
  Chunk<Format> chunk_;
  Factor<Format> state_, dy_, du_, dqk_, dkk_;
  Block dy_by_u_, dv_by_u_, dq_, dk_, term_;
  float* states_ = nullptr;

  BackwardTask task_{};
  int64_t chunks_ = 0;
  int64_t member_ = 0;  // of the group of value heads
  Right q_right_{};
};

// Scratch holds each thread's buffers, the saved chunks, and then each document's shares. Chunks are saved in
// a place for each thread, or in one for each key head and token, whichever takes less.
struct BackwardScratch {
  BackwardScratch(const ops::GatedDeltaBackward& op, int threads) {
    const int64_t tokens = op.in.v.rows;
    buffer_floats = most_of_formats(op.in.v.dtype, [&]<typename Format>(Format) {
      ScratchDealer counter(nullptr);
      chunk_floats = std::max(chunk_floats, Backward<Format>(op, counter).saved_floats());
      return counter.floats();
    });
    chunks_per_thread = std::min(op.documents.max_length, tokens) / kChunk;
    chunks_per_head = tokens / kChunk;
    by_thread = threads * chunks_per_thread <= op.shape.key_heads * chunks_per_head;
    saved = threads * buffer_floats;
    shares = saved +
             chunk_floats * (by_thread ? threads * chunks_per_thread : op.shape.key_heads * chunks_per_head);
    floats = shares + tokens * 2 * op.shape.value_heads;  // each token may be a document
  }

  int64_t saved_for(Range document, int64_t key_head, int thread) const {
    return saved + chunk_floats * (by_thread ? thread * chunks_per_thread
                                             : key_head * chunks_per_head + document.first / kChunk);
  }

  int64_t buffer_floats = 0, chunk_floats = 0, chunks_per_thread = 0, chunks_per_head = 0;
  bool by_thread = false;
  int64_t saved = 0, shares = 0, floats = 0;  // where these two start, and where all ends
};

void run_backward(const ops::GatedDeltaBackward& op, const Workers& workers) {
  const BackwardScratch scratch(op, workers.threads());
  float* memory = workers.scratch<float>();
  const int64_t key_heads = op.shape.key_heads, heads = op.shape.value_heads;
  const Tensor shares = Tensor::matrix(reinterpret_cast<std::byte*>(memory + scratch.shares), DType::f32,
                                       op.documents.count(), 2 * heads);
  STRATA_CHECK(shares.rows <= op.in.v.rows);
  std::fill_n(shares.as<float>(), shares.elements(), 0.0F);
  workers.for_each_task(shares.rows * key_heads, [&](int64_t index, int thread) HWY_ATTR {
    const Range document = document_of(op.documents, index / key_heads);
    const int64_t key_head = index % key_heads;
    STRATA_CHECK(document.count <= op.documents.max_length);
    with_format(op.in.v.dtype, workers.bf16_products(), [&]<typename Format>(Format, auto) {
      ScratchDealer deal(memory + thread * scratch.buffer_floats);
      Backward<Format>(op, deal).run({document, key_head,
                                      memory + scratch.saved_for(document, key_head, thread),
                                      row_of<float>(shares, index / key_heads)});
    });
  });
  if (!op.da_log.empty()) sum_columns(shares.slice_columns(0, heads), op.da_log, op.accumulate, workers);
  if (!op.ddt_bias.empty())
    sum_columns(shares.slice_columns(heads, heads), op.ddt_bias, op.accumulate, workers);
}

}  // namespace
}  // namespace delta

namespace {

void gated_delta_backward(const ops::GatedDeltaBackward& op, const Workers& workers) {
  delta::run_backward(op, workers);
}

int64_t gated_delta_backward_floats(const ops::GatedDeltaBackward& op, int threads) {
  return delta::BackwardScratch(op, threads).floats;
}

}  // namespace
}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strata::cpu {

STRATA_DISPATCH_KERNEL(GatedDeltaBackward, gated_delta_backward);
HWY_EXPORT(gated_delta_backward_floats);

int64_t scratch_bytes(const ops::GatedDeltaBackward& op, int threads) {
  return HWY_DYNAMIC_DISPATCH(gated_delta_backward_floats)(op, threads) * size_of(DType::f32);
}

}  // namespace strata::cpu
#endif
