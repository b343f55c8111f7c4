#pragma once

// The chunked gated delta rule (Yang, Kautz and Hatamizadeh, "Gated Delta Networks"), and the part of it that
// needs no state.
//
// Let Q and K hold a chunk's scaled queries and keys in their rows, and S be the state before it. D[i, j] is
// the decay from token j to token i >= j; e[i] is that from S to token i, and f[j] that from token j to the
// chunk's end. Each is zero across the start of a document, so chunks pay no heed to documents. Then
//
//   T  = (I + the strictly lower part of diag(beta) (D * K K^T))^-1      P = D * Q K^T
//   U  = T diag(beta) (V - diag(e) K S)
//   Y  = diag(e) Q S + P U
//   S' = e[last] S + K^T diag(f) U
//
// The tensor cores get q and k as they come, without a second rounding. Their scales join the other factors.

#include "core/cuda/attention/mask.cuh"
#include "core/cuda/delta/gates.cuh"
#include "core/cuda/delta/strips.cuh"
#include "core/cuda/kernels/curve.cuh"

namespace strata::cuda::delta::chunked {

constexpr int kChunk = 64;  // tokens
constexpr int kSize = 128;  // of keys and of values
constexpr int kSlice = 64;  // the values that a block has at a time
constexpr int kSlices = kSize / kSlice;

using KeyTile = SharedTile<kChunk, kSize>;
using SliceTile = SharedTile<kChunk, kSlice>;
using StateTile = SquaresTile<kSlice, kSize>;    // a slice of S or its gradient, transposed
using UpdateTile = SquaresTile<kSlice, kChunk>;  // a slice of U, transposed

// Its lower part is P. Its upper part is that of T's transpose, whose diagonal is ones.
using MixingTile = SquaresTile<kChunk, kChunk>;

struct Heads {
  int values;
  int group;  // the value heads of one key head

  // Buffers hold a record for each chunk and value head, in this order, or one for each slice of those.
  __device__ int record(int chunk, int head) const { return chunk * values + head; }
};

// What the walks need of a record.
struct alignas(kPackBytes) Factors {
  float beta[kChunk];
  float recall[kChunk];  // e * k_scale
  float write[kChunk];   // f * k_scale
  float read[kChunk];    // e * q_scale
  float kept;            // e[last]
};

struct Terms {
  Factors factors;
  float level[kChunk];  // log2 of the decay since the start of the document or the chunk
  int start[kChunk];    // of the token's document, from the chunk's
  float q_scale[kChunk], k_scale[kChunk];

  // D[i, j] or D[j, i], whichever is in the lower part.
  __device__ __forceinline__ float decay(int i, int j) const {
    const float exponent = -fabsf(level[i] - level[j]);
    return power_of_two(start[i] == start[j] ? exponent : -INFINITY);
  }
};

// A buffer of records is a matrix of floats, with one in each row.
template <typename Record, typename Float>
__device__ __forceinline__ Record& record_in(const View<Float>& records, int index) {
  return *reinterpret_cast<Record*>(records.row(index));
}

template <int kThreads, typename Record>
__device__ __forceinline__ void start_load(Record& to, const View<const float>& records, int index) {
  constexpr int floats = sizeof(Record) / sizeof(float), pack = kPackBytes / sizeof(float);
  const auto own = static_cast<int>(threadIdx.x % kThreads * pack);
  const float* from = records.row(index) + own;
#pragma unroll
  for (int at = 0; at < floats; at += kThreads * pack) {
    if (at + own < floats) start_copy(reinterpret_cast<float*>(&to) + own + at, from + at, true);
  }
}

// After it, each thread sees what any has started to copy, and all have finished with what they read before.
__device__ __forceinline__ void await_tiles() {
  finish_copies();
  __syncthreads();
}

constexpr int kTermsThreads = 2 * kChunk;

struct TermsShared {
  KeyTile q, k;
  alignas(kPackBytes) float matrix[kChunk][kChunk + 4];  // P, and above it the transpose of T^-1
  float steps[kChunk];                                   // log2 of each token's decay
  Terms terms;
};

__device__ __forceinline__ float sum_of_squares(KeyTile& tile, int row) {
  float sum = 0;
#pragma unroll
  for (int pack = 0; pack < kSize / kBf16Pack; ++pack) {
    const auto values = unpack(*tile.panels[pack / kPanelPacks].at(0, row, pack % kPanelPacks));
#pragma unroll
    for (int i = 0; i < kBf16Pack; ++i) sum += values[i] * values[i];
  }
  return sum;
}

// Half of the steps of a forward substitution.
template <int kFirst>
__device__ __forceinline__ void substitute(const TermsShared& shared, float (&column)[kChunk]) {
#pragma unroll
  for (int j = kFirst; j < kFirst + kChunk / 2; ++j) {
#pragma unroll
    for (int first = (j + 1) / 4 * 4; first < kChunk; first += 4) {
      const Floats<4> below = load<4>(&shared.matrix[j][first]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i > j) column[first + i] -= below[i] * column[j];
      }
    }
  }
}

// Finds column `own` of T in fp32, and writes row `own` of the mixing matrix.
__device__ __forceinline__ void invert(const TermsShared& shared, int own, MixingTile& mixing) {
  float column[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) column[i] = i == own ? 1 : 0;
  if (own < kChunk / 2) substitute<0>(shared, column);  // the other columns start with zeros
  substitute<kChunk / 2>(shared, column);
#pragma unroll
  for (int first = 0; first < kChunk; first += kBf16Pack) {
    auto values = load<kBf16Pack>(&shared.matrix[own][first]);
#pragma unroll
    for (int i = 0; i < kBf16Pack; ++i) values[i] = first + i > own ? column[first + i] : values[i];
    store(reinterpret_cast<Bf16*>(mixing.pairs[own / 8][first / 8]) + own % 8 * kBf16Pack, values);
  }
}

// A block for each record.
__global__ void __launch_bounds__(kTermsThreads, 4)
    find_terms(View<const Bf16> q, View<const Bf16> k, View<const Bf16> a, View<const Bf16> b,
               View<const Bf16> a_log, View<const Bf16> dt_bias, View<const int32_t> offsets, Heads heads,
               View<float> all_terms, View<float> mixing) {
  auto& shared = *static_cast<TermsShared*>(dynamic_shared_memory());
  Terms& terms = shared.terms;
  const auto record = static_cast<int>(blockIdx.x), own = static_cast<int>(threadIdx.x % kChunk);
  const int head = record % heads.values, first_token = record / heads.values * kChunk,
            token = first_token + own;
  const bool first_half = threadIdx.x < kChunk, exists = token < q.rows;

  shared.q.start_load<kTermsThreads>(q, first_token, head / heads.group * kSize, kSize);
  shared.k.start_load<kTermsThreads>(k, first_token, head / heads.group * kSize, kSize);
  if (first_half) {
    // A lower step leaves nothing either, and would cost the differences of later levels their precision.
    constexpr float lowest = -128;
    const float biased_a = exists ? element(a, token, head) + element(dt_bias, 0, head) : 0;
    const float step = kLog2E * log_decay(element(a_log, 0, head), biased_a);
    shared.steps[own] = step < lowest ? lowest : step;
    terms.factors.beta[own] = exists ? logistic(element(b, token, head)) : 0;
  } else {
    terms.start[own] = exists ? document_of(token, offsets).begin - first_token : own;
  }
  await_tiles();

  const int start = terms.start[own];
  if (first_half) {
    float level = 0;
#pragma unroll 16
    for (int i = 0; i < kChunk; ++i) level += i >= start && i <= own ? shared.steps[i] : 0;
    terms.level[own] = level;
  }
  const float scale = unit_scale(sum_of_squares(first_half ? shared.k : shared.q, own));
  (first_half ? terms.k_scale : terms.q_scale)[own] = first_half ? scale : scale / sqrtf(kSize);
  const auto first_row = static_cast<int>(threadIdx.x / kWarpSize * 16);
  Strip<kChunk> qk, kk;
  WarpProducts::add_with_transpose(qk, shared.q, first_row, shared.k);
  WarpProducts::add_with_transpose(kk, shared.k, first_row, shared.k);
  __syncthreads();

  qk.for_each([&](float product, int i, int j) {
    const int row = first_row + qk.row(i), column = qk.column(j);
    const float lower = product * terms.q_scale[row];
    const float upper = kk.own[i][j] * terms.k_scale[row] * terms.factors.beta[column];
    qk.own[i][j] = terms.k_scale[column] * terms.decay(row, column) * (column <= row ? lower : upper);
  });
  qk.for_each_pair([&](const Floats<2>& pair, int row, int column) {
    *reinterpret_cast<Pack<float, 2>*>(&shared.matrix[first_row + row][column]) = pack_as<float>(pair);
  });
  __syncthreads();

  if (first_half) return invert(shared, own, record_in<MixingTile>(mixing, record));
  auto& result = record_in<Terms>(all_terms, record);
  const float since_state = start < 0 ? power_of_two(terms.level[own]) : 0;
  result.factors.beta[own] = terms.factors.beta[own];
  result.factors.recall[own] = since_state * terms.k_scale[own];
  result.factors.write[own] = terms.decay(kChunk - 1, own) * terms.k_scale[own];
  result.factors.read[own] = since_state * terms.q_scale[own];
  if (own == kChunk - 1) result.factors.kept = since_state;
  result.level[own] = terms.level[own];
  result.start[own] = start;
  result.q_scale[own] = terms.q_scale[own];
  result.k_scale[own] = terms.k_scale[own];
}

}  // namespace strata::cuda::delta::chunked
