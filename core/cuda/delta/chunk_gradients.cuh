#pragma once

// The gradients of q, k and the decays, for all chunks at once, from what the walks have left. In the
// notation of chunk_terms.cuh, with G = D * dY U^T and H = -D * dV U^T less its diagonal:
//
//   dQ = diag(e) dY S^T + G K
//   dK = diag(f) U dS'^T - diag(e) dV S^T + G^T Q + (H + H^T) K
//
// Each term passes from a source, which is S or a token, to a later sink, which is a token or S'. The
// gradient of a token's log-decay is the sum of the terms that pass it. Those are added as they are: as a
// difference of products that were rounded to bf16, it would be mostly error where the decay is strong.

#include "core/cuda/delta/chunk_terms.cuh"
#include "core/cuda/reduce.cuh"

namespace strata::cuda::delta::chunked {

// A warp has one strip of the tokens, and one half of the columns of each result.
constexpr int kStrips = kChunk / 16, kHalves = 2;
constexpr int kGradientThreads = kStrips * kHalves * kWarpSize;

using KeyStrip = Strip<kSize / kHalves>;
using TokenStrip = Strip<kChunk / kHalves>;

// Each warp's sums of those terms, for one slice of a record's values. A token's balance is what enters it,
// less what it sends to other tokens. It has a part from the token's row, and one from its column.
struct Shares {
  float row_balance[kHalves][kChunk], column_balance[kStrips][kChunk];
  float token_to_end[kHalves][kChunk];
  float state_to_end[kStrips * kHalves];  // without e[last]
  float dv_dot_u[kChunk];
};

struct GradientsShared {
  KeyTile q, k;
  StateTile state, dstate;
  UpdateTile u;
  SliceTile dy, dv;
  Terms terms[2];  // by turns
  float along[2][kHalves][kChunk];
};

// The sum over the four lanes that share a row.
__device__ __forceinline__ float row_total(float x) {
  return warp_reduce(x, Add{}, 4);
}

// Sums x over the eight lanes that share these eight columns. A lane gets the total of x[lane / 4].
__device__ __forceinline__ float column_total(float (&x)[8]) {
#pragma unroll
  for (int left = 4; left > 0; left /= 2) {
    const bool upper = (lane_index() & 4 * left) != 0;
#pragma unroll
    for (int j = 0; j < left; ++j) {
      const float low = x[j], high = x[j + left];
      x[j] = (upper ? high : low) + __shfl_xor_sync(0xffffffffU, upper ? low : high, 4 * left);
    }
  }
  return x[0];
}

// One warp's part of a chunk and key head.
class WarpGradients {
 public:
  __device__ __forceinline__ explicit WarpGradients(GradientsShared& shared)
      : shared_(shared), products_(scaled_products()) {}

  __device__ static int strip() { return static_cast<int>(threadIdx.x / kWarpSize % kStrips); }
  __device__ static int half() { return static_cast<int>(threadIdx.x / kWarpSize / kStrips % kHalves); }
  __device__ static int first_row() { return 16 * strip(); }

  // Adds a slice's G and H.
  __device__ __forceinline__ void add_token_terms(const RoundedStrip<kSlice>& dy,
                                                  const RoundedStrip<kSlice>& u, const Terms& terms,
                                                  Shares& shares) {
    float by_column[TokenStrip::kOwnColumns] = {};
    balance_[0] = balance_[1] = 0;
#pragma unroll
    for (int first = 0; first < kChunk / kHalves; first += 16) {
      const int left = first_token() + first;
      Strip<16> dy_u, u_dv;
      if (left <= first_row()) multiply<As::is>(dy_u, dy, shared_.u, 0, left);
      if (left >= first_row()) multiply<As::transposed>(u_dv, u, shared_.dv, left);
      dy_u.for_each([&](float lower, int i, int in_square) {
        const int j = first / 4 + in_square;
        const float upper = u_dv.own[i][in_square];
        const float each = terms.decay(row(i), token(j)) * (token(j) <= row(i) ? lower : -upper);
        pairs_.own[i][j] += each;
        balance_[i] += each * value_of(products_, i, j);
        by_column[j] -= each * value_of(products_, i, j);
      });
      if (left != first_row() || lane_index() % 4 != lane_index() / 8)
        continue;  // it has no diagonal element
      const bool odd = row(0) % 2 == 1;
      shares.dv_dot_u[row(0)] = odd ? u_dv.own[0][1] : u_dv.own[0][0];
      shares.dv_dot_u[row(1)] = odd ? u_dv.own[1][3] : u_dv.own[1][2];
    }
    shares.column_balance[strip()][token(lane_index() / 4)] = column_total(by_column);
  }

  // Adds a slice's products with S and dS'.
  __device__ __forceinline__ void add_state_terms(const RoundedStrip<kSlice>& dy,
                                                  const RoundedStrip<kSlice>& dv,
                                                  const RoundedStrip<kSlice>& u, const Factors& factors,
                                                  Shares& shares) {
    float to_end[2] = {};
    add_state_product(dq_, dy, shared_.state, factors.read, 1, shared_.q, balance_);
    add_state_product(dk_, dv, shared_.state, factors.recall, -1, shared_.k, balance_);
    add_state_product(dk_, u, shared_.dstate, factors.write, 1, shared_.k, to_end);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float into = row_total(balance_[i]), out = row_total(to_end[i]);
      if (lane_index() % 4 != 0) continue;
      shares.row_balance[half()][row(i)] = into;
      shares.token_to_end[half()][row(i)] = out;
    }

    float through = 0;
#pragma unroll 1
    for (unsigned at = threadIdx.x * kBf16Pack; at < kSlice * kSize; at += kGradientThreads * kBf16Pack) {
      const auto state = load<kBf16Pack>(reinterpret_cast<const Bf16*>(&shared_.state) + at),
                 dstate = load<kBf16Pack>(reinterpret_cast<const Bf16*>(&shared_.dstate) + at);
#pragma unroll
      for (int j = 0; j < kBf16Pack; ++j) through += state[j] * dstate[j];
    }
    through = warp_reduce(through, Add{});
    if (lane_index() == 0) shares.state_to_end[threadIdx.x / kWarpSize] = through;
  }

  // The whole block calls it, after the last slice of the last head.
  __device__ __forceinline__ void finish(const View<Bf16>& dq, const View<Bf16>& dk, int top, int column) {
    const Terms& terms = shared_.terms[0];
    SliceTile &g = shared_.dy, &h = shared_.dv;
    scale(pairs_);
    pairs_.for_each([&](float, int i, int j) {
      if (j % 2 != 0) return;
      const uint32_t both = pack_as<Bf16>(Floats<2>{{pairs_.own[i][j], pairs_.own[i][j + 1]}}).words[0];
      const uint32_t lower = (token(j) <= row(i) ? 0xffffU : 0) | (token(j) < row(i) ? 0xffff0000U : 0);
      const int pack = token(j) / kBf16Pack, word = token(j) % kBf16Pack / 2;
      g.panels[0].at(0, row(i), pack)->words[word] = both & lower;
      h.panels[0].at(0, row(i), pack)->words[word] = both & ~lower;
    });
    __syncthreads();
    multiply<As::is>(dq_, strip_of<kChunk, As::is>(g, first_row(), 0), shared_.k, 0, first_key());
    multiply<As::is>(dk_, strip_of<kChunk, As::transposed>(g, 0, first_row()), shared_.q, 0, first_key());
    multiply<As::is>(dk_, strip_of<kChunk, As::is>(h, first_row(), 0), shared_.k, 0, first_key());
    multiply<As::is>(dk_, strip_of<kChunk, As::transposed>(h, 0, first_row()), shared_.k, 0, first_key());
    remove_part_along(dq_, shared_.q, terms.q_scale, kSize, shared_.along[0]);
    remove_part_along(dk_, shared_.k, terms.k_scale, 1, shared_.along[1]);
    dq_.store(dq, top + first_row(), column + first_key(), kSize / kHalves);
    dk_.store(dk, top + first_row(), column + first_key(), kSize / kHalves);
  }

 private:
  using RoundedTokens = RoundedStrip<kChunk / kHalves>;

  __device__ static int row(int i) {
    return first_row() + KeyStrip::row(i);
  }
  __device__ static int first_token() {
    return half() * (kChunk / kHalves);
  }
  __device__ static int first_key() {
    return half() * (kSize / kHalves);
  }

  __device__ static int token(int j) {
    return first_token() + TokenStrip::column(j);
  }

  // By the scales of a query and a key in the lower part, and of two keys in the upper.
  __device__ __forceinline__ void scale(TokenStrip& x) const {
    const Terms& terms = shared_.terms[0];
    x.for_each([&](float& each, int i, int j) {
      const float q_scale = terms.q_scale[row(i)], k_scale = terms.k_scale[row(i)];
      each *= terms.k_scale[token(j)] * (token(j) <= row(i) ? q_scale : k_scale);
    });
  }

  __device__ __forceinline__ RoundedTokens scaled_products() const {
    TokenStrip qk, kk;
    multiply<As::transposed>(qk, strip_of<kSize, As::is>(shared_.q, first_row(), 0), shared_.k,
                             first_token());
    multiply<As::transposed>(kk, strip_of<kSize, As::is>(shared_.k, first_row(), 0), shared_.k,
                             first_token());
    qk.for_each([&](float& each, int i, int j) {
      each = token(j) < row(i) ? each : token(j) > row(i) ? -kk.own[i][j] : 0;
    });
    scale(qk);
    return RoundedTokens(qk);
  }

  // gradient += sign * diag(factors) left state^T, and terms += the dot product of each row of that with x's.
  __device__ __forceinline__ void add_state_product(KeyStrip& gradient, const RoundedStrip<kSlice>& left,
                                                    StateTile& state, const float* factors, float sign,
                                                    KeyTile& x, float (&terms)[2]) const {
    constexpr int at_once = 32;
    const float factor[2] = {sign * factors[row(0)], sign * factors[row(1)]};
    float dots[2] = {};
#pragma unroll
    for (int first = 0; first < kSize / kHalves; first += at_once) {
      // Tokens of other documents skip it. Here inside the loop, the branch also keeps the compiler from
      // loading for all products at once, which spills registers.
      if (__all_sync(0xffffffffU, factor[0] == 0 && factor[1] == 0)) continue;
      Strip<at_once> product;
      multiply<As::is>(product, left, state, 0, first_key() + first);
      const auto own_x = strip_of<at_once, As::is>(x, first_row(), first_key() + first);
      product.for_each([&](float each, int i, int j) {
        gradient.own[i][first / 4 + j] += factor[i] * each;
        dots[i] += each * value_of(own_x, i, j);
      });
    }
    terms[0] += factor[0] * dots[0];
    terms[1] += factor[1] * dots[1];
  }

  // The gradient through unit(x). `scales` squared, times `size`, is one over x's squared length.
  __device__ __forceinline__ void remove_part_along(KeyStrip& gradient, KeyTile& x, const float* scales,
                                                    float size, float (&along)[kHalves][kChunk]) const {
    const auto own_x = strip_of<kSize / kHalves, As::is>(x, first_row(), first_key());
    float dots[2] = {};
    gradient.for_each([&](float each, int i, int j) { dots[i] += each * value_of(own_x, i, j); });
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float total = row_total(dots[i]);
      if (lane_index() % 4 == 0) along[half()][row(i)] = total * scales[row(i)] * scales[row(i)] * size;
    }
    __syncthreads();
    gradient.for_each([&](float& each, int i, int j) {
      each -= (along[0][row(i)] + along[1][row(i)]) * value_of(own_x, i, j);
    });
  }

  GradientsShared& shared_;
  RoundedTokens products_;  // Q K^T below the diagonal, and -K K^T above it, where the row is the source
  TokenStrip pairs_;        // G + H^T, summed over the group's heads
  KeyStrip dq_, dk_;        // of q and k as they come, but with constant scales
  float balance_[2] = {};
};

// A block for each chunk and key head, which takes its value heads' slices in turn. The states load while the
// tokens' vectors are multiplied, and the next vectors while the states are.
__global__ void __launch_bounds__(kGradientThreads)
    find_gradients(View<const Bf16> q, View<const Bf16> k, View<const float> u, View<const Bf16> dy,
                   View<const Bf16> dv, View<const float> states, View<const float> dstates,
                   View<const float> terms, Heads heads, View<Bf16> dq, View<Bf16> dk, View<float> shares) {
  constexpr int threads = kGradientThreads;
  auto& shared = *static_cast<GradientsShared*>(dynamic_shared_memory());
  const int key_heads = heads.values / heads.group, slices = heads.group * kSlices;
  const auto key_head = static_cast<int>(blockIdx.x % key_heads);
  const auto token = static_cast<int>(blockIdx.x / key_heads * kChunk);
  const int first_slice = static_cast<int>(blockIdx.x) * slices;  // of all records'
  const auto start_vectors = [&](int slice) {
    const int column = (key_head * slices + slice) * kSlice;
    start_load<threads>(shared.u, u, first_slice + slice);
    shared.dy.start_load<threads>(dy, token, column, kSlice);
    shared.dv.start_load<threads>(dv, token, column, kSlice);
    start_load<threads>(shared.terms[slice & 1], terms, (first_slice + slice) / kSlices);
  };

  shared.q.start_load<threads>(q, token, key_head * kSize, kSize);
  shared.k.start_load<threads>(k, token, key_head * kSize, kSize);
  start_vectors(0);
  await_tiles();
  WarpGradients warp(shared);
  for (int slice = 0; slice < slices; ++slice) {
    auto& own_shares = record_in<Shares>(shares, first_slice + slice);
    start_load<threads>(shared.state, states, first_slice + slice);
    start_load<threads>(shared.dstate, dstates, first_slice + slice);
    const auto own_dy = strip_of<kSlice, As::is>(shared.dy, warp.first_row(), 0),
               own_u = strip_of<kSlice, As::transposed>(shared.u, 0, warp.first_row());
    warp.add_token_terms(own_dy, own_u, shared.terms[slice & 1], own_shares);
    const auto own_dv = strip_of<kSlice, As::is>(shared.dv, warp.first_row(), 0);
    await_tiles();

    if (slice + 1 < slices) start_vectors(slice + 1);
    warp.add_state_terms(own_dy, own_dv, own_u, shared.terms[slice & 1].factors, own_shares);
    await_tiles();
  }
  warp.finish(dq, dk, token, key_head * kSize);
}

// A block for each record, and a thread for each token. What passes a token is its balance and those of the
// later tokens of its document, and what reaches the chunk's end from before it.
__global__ void __launch_bounds__(kChunk)
    sum_shares(View<const float> all_shares, View<const float> all_terms, Heads heads,
               View<float> gate_terms) {
  __shared__ float balance[kChunk], to_end[kChunk];
  __shared__ int starts[kChunk];
  const auto record = static_cast<int>(blockIdx.x), own = static_cast<int>(threadIdx.x);
  const auto& terms = record_in<const Terms>(all_terms, record);
  float own_balance = 0, own_to_end = 0, through = 0, dv_dot_u = 0;
  for (int slice = 0; slice < kSlices; ++slice) {
    const auto& shares = record_in<const Shares>(all_shares, record * kSlices + slice);
    for (const auto& share : shares.row_balance) own_balance += share[own];
    for (const auto& share : shares.column_balance) own_balance += share[own];
    for (const auto& share : shares.token_to_end) own_to_end += share[own];
    for (const float share : shares.state_to_end) through += share;
    dv_dot_u += shares.dv_dot_u[own];
  }
  const int start = terms.start[own];
  balance[own] = own_balance;
  to_end[own] = own_to_end;
  starts[own] = start;
  __syncthreads();

  const int token = record / heads.values * kChunk + own, head = record % heads.values;
  if (token >= gate_terms.rows) return;
  float passing = through * terms.factors.kept;
#pragma unroll 16
  for (int i = 0; i < kChunk; ++i) passing += starts[i] != start ? 0 : i < own ? to_end[i] : balance[i];
  gate_terms.row(token)[head] = start == own ? 0 : passing;
  gate_terms.row(token)[heads.values + head] = dv_dot_u;
}

}  // namespace strata::cuda::delta::chunked
