// The gated delta rule in chunks of kChunk tokens of one document, which turns nearly all of it into
// products.
//
// The rows of Q and K are a chunk's unit queries, with their scale, and unit keys. S is the state before the
// chunk. D[t, s] is the decay from token s to token t, and 0 for s > t. The decay from the chunk's start to
// each token is `from_start`, and from each token to its end `to_end`. With * for products by element or by
// row:
//
//   U = beta * (V - from_start * (K S)) + L U    what each token writes; L = -beta * D * (K K^T) below the
//   diagonal Y = from_start * (Q S) + (D * (Q K^T)) U S = (the whole chunk's decay) S + K^T (to_end * U)
//
// U is found by substitution, in fp32. Decays are only ever multiplied, so none overflows and nothing
// cancels. The state is fp32. With paired products, the factors are rounded to bf16.

#include <cmath>

#include "core/cpu/delta_products-inl.h"
#include "core/ops.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE::delta {

// Longer chunks pass over the state less often, but the work among their tokens grows with their length.
constexpr int64_t kChunk = 32;

inline Range document_of(const ops::Documents& documents, int64_t index) {
  const int32_t* offsets = documents.offsets.as<int32_t>() + index;
  return {offsets[0], offsets[1] - offsets[0]};
}

// It is empty beyond either end of the document.
inline Range chunk_of(Range document, int64_t index) {
  return overlap(document, {document.first + index * kChunk, kChunk});
}

template <typename Byte>
TensorView<Byte> part(const TensorView<Byte>& x, Range tokens, Range columns) {
  return x.slice_rows(tokens.first, tokens.count).slice_columns(columns);
}

HWY_INLINE float element(const ConstTensor& x, int64_t row, int64_t column) {
  return x.dtype == DType::bf16 ? bf16_to_float(row_of<Bf16>(x, row)[column]) : row_of<float>(x, row)[column];
}

// Makes the rows of x `length` long, and notes what each was multiplied by.
inline void normalise(const Block& x, int64_t rows, float length, float* factors) {
  for (int64_t row = 0; row < rows; ++row) factors[row] = length / std::sqrt(dot_rows(x, x, row) + 1e-6F);
  scale_rows(x, rows, factors);
}

// Of one value head, for each token of a chunk. Padding neither decays nor writes.
struct Gates {
  HWY_NOINLINE void read(const ops::DeltaInputs& in, Range tokens, int64_t head) {
    const float rate = std::exp(element(in.a_log, 0, head)), bias = element(in.dt_bias, 0, head);
    for (int64_t t = 0; t < tokens.count; ++t) {
      const float x = element(in.a, tokens.first + t, head) + bias, odds = std::exp(-std::abs(x));
      g[t] = -rate * (std::max(x, 0.0F) + std::log1p(odds));
      g_slope[t] = -rate * (x < 0 ? odds : 1) / (1 + odds);
      decay[t] = std::exp(g[t]);
      beta[t] = 1 / (1 + std::exp(-element(in.b, tokens.first + t, head)));
    }
    std::fill(decay + tokens.count, decay + kChunk, 1.0F);
    std::fill(beta + tokens.count, beta + kChunk, 0.0F);
  }

  float g[kChunk], g_slope[kChunk];  // the log of the decay, and its slope by a
  float decay[kChunk], beta[kChunk];
};

// What the forward and the backward pass both find of a chunk.
template <typename Format>
struct Chunk {
  Chunk(int64_t key_size, int64_t value_size, ScratchDealer& deal)
      : key_size(key_size),
        q(kChunk, key_size, deal),
        k(kChunk, key_size, deal),
        u(kChunk, value_size, deal),
        scores(kChunk, kChunk, deal),
        v(kChunk, value_size, deal),
        qk(kChunk, kChunk, deal),
        kk(kChunk, kChunk, deal),
        decays(kChunk, kChunk, deal),
        lower(kChunk, kChunk, deal) {}

  void multiply(Left a, Right b, const Block& c, Sizes sizes, Kept kept = {}) {
    delta::multiply<Format>(a, b, c, sizes, kept, lookahead);
  }

  // Starts a chunk.
  void read_keys(const ops::DeltaInputs& in, Range chunk_tokens, int64_t key_head) {
    tokens = chunk_tokens;
    rows = round_up(tokens.count, kRowStep);
    key_columns = {key_head * key_size, key_size};
    k.read(part(in.k, tokens, key_columns), rows);
    normalise(k, rows, 1, k_factors);
    k_left = k.left(rows);
    k_right = k.right(rows);
    k_turned = k.turned(rows);
    multiply(k_left, k_turned, kk, {rows, k.columns, rows});
  }

  void read_queries(const ops::DeltaInputs& in) {
    q.read(part(in.q, tokens, key_columns), rows);
    normalise(q, rows, 1 / std::sqrt(static_cast<float>(key_size)), q_factors);
    q_left = q.left(rows);
    multiply(q_left, k_turned, qk, {rows, k.columns, rows});
  }

  // Starts a value head of the keys' group.
  void read_gates(const ops::DeltaInputs& in, int64_t head) {
    gates.read(in, tokens, head);
    for (int64_t t = 0; t < rows; ++t) from_start[t] = (t > 0 ? from_start[t - 1] : 1) * gates.decay[t];
    for (int64_t j = 0; j < rows; j += kLanes) {
      const Vector sources = hn::Iota(kFloats, static_cast<float>(j));
      Vector decay = zeros();
      for (int64_t t = 0; t < rows; ++t) {
        decay = hn::IfThenElse(sources == broadcast(static_cast<float>(t)), broadcast(1),
                               decay * broadcast(gates.decay[t]));
        store(decay, decays[t] + j);
        store(decay * load(kk[t] + j) * broadcast(-gates.beta[t]), lower[t] + j);
      }
    }
  }
  const float* to_end() const { return decays[rows - 1]; }
  Kept whole_decay() const { return {&from_start[rows - 1]}; }

  // Finds U. The state is null where it is zero.
  void find_writes(const ConstTensor& values, const Right* state) {
    (state != nullptr ? v : u).read(values, rows);
    if (state != nullptr) {
      multiply(k_left, *state, u, {rows, k.columns, u.columns});
      for (int64_t t = 0; t < rows; ++t) {
        const Vector decay = broadcast(from_start[t]), beta = broadcast(gates.beta[t]);
        const float* value = v[t];
        float* write = u[t];
        for (int64_t i = 0, end = u.columns; i < end; i += kLanes)
          store(beta * hn::NegMulAdd(decay, load(write + i), load(value + i)), write + i);
      }
    } else {
      scale_rows(u, rows, gates.beta);
    }
    substitute(lower, false, u, rows);
  }

  // scores = D * (Q K^T)
  void find_scores() {
    for (int64_t t = 0; t < rows; ++t) {
      for (int64_t j = 0; j < rows; j += kLanes) store(load(decays[t] + j) * load(qk[t] + j), scores[t] + j);
    }
  }

  // Takes the state to the end of the chunk, which spoils U.
  void update(const Block& state, bool is_zero) {
    scale_rows(u, rows, to_end());
    multiply(k_right.transposed(), u.right(rows), state, {k.columns, rows, u.columns},
             is_zero ? Kept{} : whole_decay());
  }

  int64_t key_size;
  Factor<Format> q, k, u, scores;
  Block v, qk, kk, decays, lower;
  Lookahead lookahead;

  Range tokens, key_columns;
  int64_t rows = 0;  // the tokens, padded
  float q_factors[kChunk], k_factors[kChunk], from_start[kChunk];
  Left q_left, k_left;
  Right k_right, k_turned;
  Gates gates;
};

// Calls body with each format that this instruction set may multiply in, and returns the largest result.
template <typename Body>
int64_t most_of_formats(DType dtype, const Body& body) {
  const auto of_format = [&](auto format, auto /*element*/) { return body(format); };
  return std::max(with_format(dtype, Bf16Products::widened, of_format),
                  with_format(dtype, Bf16Products::paired, of_format));
}

}  // namespace strata::cpu::HWY_NAMESPACE::delta
HWY_AFTER_NAMESPACE();
