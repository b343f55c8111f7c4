#pragma once

// One kernel sums dq over keys, and another dk and dv over queries. Both compute the scores and their
// gradients, so they take seven products where one kernel would take five; but no two blocks add to one
// result, so every run gives the same bits.

#include "core/cuda/attention/fused_tiling.cuh"

namespace strata::cuda::fused {

// What the backward pass needs of one query of one head.
struct alignas(8) QueryTerms {
  float log2_total;     // of its softmax
  float mean_gradient;  // dy . y: the mean of its probabilities' gradients
};

// Turns q . k into probabilities, and the probabilities' gradients into those of q . k, less the scale.
// terms_of(i, j) gives the QueryTerms of a lane's element.
template <typename Tiles, typename TermsOf>
__device__ __forceinline__ void softmax_backward(typename Tiles::Scores& scores,
                                                 typename Tiles::Scores& gradients, const Shape& shape,
                                                 const Mask<Tiles>& mask, int column,
                                                 const TermsOf& terms_of) {
  gradients.for_each([&](float& gradient, int i, int j) { gradient -= terms_of(i, j).mean_gradient; });
  if (shape.to_tanh != 0) {
    scores.for_each([&](float& score, int i, int j) {
      score = quick_tanh(score * shape.to_tanh);
      gradients.own[i][j] *= 1 - score * score;
    });
  }
  mask.apply(scores, column);
  scores.for_each([&](float& score, int i, int j) {
    score = power_of_two(fmaf(score, shape.to_exponent, -terms_of(i, j).log2_total));
    gradients.own[i][j] *= score;
  });
}

template <typename Tiles>
struct QueriesShared {
  SharedTile<Tiles::kRows, Tiles::kKeySize> q;
  SharedTile<Tiles::kRows, Tiles::kValueSize> dy;
  SharedTile<Tiles::kStep, Tiles::kKeySize> k;
  SharedTile<Tiles::kStep, Tiles::kValueSize> v;
  Mask<Tiles> mask;
};

// A block for each head and tile of queries.
template <typename Tiles>
__global__ void __launch_bounds__(Tiles::kThreads, Tiles::kResidentBlocks)
    backward_queries(View<const Bf16> q, View<const Bf16> k, View<const Bf16> v, View<const Bf16> dy,
                     View<const QueryTerms> terms, View<const int32_t> offsets, Shape shape, View<Bf16> dq) {
  using Products = typename Tiles::Products;
  using Scores = typename Tiles::Scores;
  constexpr int threads = Tiles::kThreads;
  auto& shared = *static_cast<QueriesShared<Tiles>*>(dynamic_shared_memory());
  const auto [head, first_query] = query_block<Tiles>(shape);
  const int k_column = head / shape.group * shape.key_size, v_column = head / shape.group * shape.value_size;
  const int first_row = first_query + Tiles::warp_row(), slice_column = Tiles::slice() * Tiles::kKeySlice;

  shared.q.template start_load<threads>(q, first_query, head * shape.key_size, shape.key_size);
  shared.dy.template start_load<threads>(dy, first_query, head * shape.value_size, shape.value_size);
  shared.mask.fill(first_query, q.rows,
                   [&](int query) { return keys_seen_by(query, offsets, shape.window); });
  const Span keys = shared.mask.steps();
  shared.v.template start_load<threads>(v, keys.begin, v_column, shape.value_size);
  QueryTerms own_terms[Scores::kOwnRows];
#pragma unroll
  for (int i = 0; i < Scores::kOwnRows; ++i) own_terms[i] = terms.row(head)[first_row + Scores::row(i)];

  Fragment<Tiles::kWarpRows, Tiles::kKeySlice> sums;
  for (int key = keys.begin; key < keys.end; key += Tiles::kStep) {
    const bool meets = shared.mask.meets(key);
    Scores scores, gradients;
    await_tiles<Tiles>();
    shared.k.template start_load<threads>(k, key, k_column, shape.key_size);
    if (meets) Products::add_with_transpose(gradients, shared.dy, Tiles::warp_row(), shared.v);

    await_tiles<Tiles>();
    if (key + Tiles::kStep < keys.end)
      shared.v.template start_load<threads>(v, key + Tiles::kStep, v_column, shape.value_size);
    if (!meets) continue;
    Products::add_with_transpose(scores, shared.q, Tiles::warp_row(), shared.k);
    softmax_backward(scores, gradients, shape, shared.mask, key, [&](int i, int) { return own_terms[i]; });
    Products::add(sums, RoundedFragment(gradients), shared.k, slice_column);
  }

  sums.for_each([&](float& sum, int, int) { sum *= shape.scale; });
  sums.store(dq, first_row, head * shape.key_size + slice_column, shape.key_size - slice_column);
}

template <typename Tiles>
struct KeysShared {
  SharedTile<Tiles::kRows, Tiles::kKeySize> k;
  SharedTile<Tiles::kRows, Tiles::kValueSize> v;
  SharedTile<Tiles::kStep, Tiles::kKeySize> q;
  SharedTile<Tiles::kStep, Tiles::kValueSize> dy;
  QueryTerms terms[Tiles::kStep];
  Mask<Tiles> mask;
};

// The query heads of each group are dealt to `parts` blocks for each tile of keys. With one part, a block
// writes dk and dv. With more it writes its share of them, as if each part were a head.
template <typename Tiles>
__global__ void __launch_bounds__(Tiles::kThreads, Tiles::kResidentBlocks)
    backward_keys(View<const Bf16> q, View<const Bf16> k, View<const Bf16> v, View<const Bf16> dy,
                  View<const QueryTerms> terms, View<const int32_t> offsets, Shape shape, int parts,
                  View<Bf16> dk, View<Bf16> dv, View<float> dk_shares, View<float> dv_shares) {
  using Products = typename Tiles::Products;
  using Scores = typename Tiles::Scores;
  constexpr int threads = Tiles::kThreads;
  auto& shared = *static_cast<KeysShared<Tiles>*>(dynamic_shared_memory());
  const int all_parts = shape.heads / shape.group * parts, part = static_cast<int>(blockIdx.x % all_parts);
  const int first_key = static_cast<int>(blockIdx.x / all_parts * Tiles::kRows);
  const int end_head = (part + 1) * shape.group / parts;
  const int k_slice = Tiles::slice() * Tiles::kKeySlice, v_slice = Tiles::slice() * Tiles::kValueSlice;

  shared.k.template start_load<threads>(k, first_key, part / parts * shape.key_size, shape.key_size);
  shared.v.template start_load<threads>(v, first_key, part / parts * shape.value_size, shape.value_size);
  shared.mask.fill(first_key, k.rows, [&](int key) { return queries_that_see(key, offsets, shape.window); });
  const Span queries = shared.mask.steps();
  int head = part * shape.group / parts, query = queries.begin;
  shared.q.template start_load<threads>(q, query, head * shape.key_size, shape.key_size);

  Fragment<Tiles::kWarpRows, Tiles::kKeySlice> k_sums;
  Fragment<Tiles::kWarpRows, Tiles::kValueSlice> v_sums;
  while (head < end_head) {
    const bool meets = shared.mask.meets(query);
    Scores scores, gradients;
    await_tiles<Tiles>();
    shared.dy.template start_load<threads>(dy, query, head * shape.value_size, shape.value_size);
    if (const auto pair = static_cast<int>(2 * threadIdx.x); pair < Tiles::kStep)
      start_copy(&shared.terms[pair], terms.row(head) + query + pair, true);
    if (meets) Products::add_with_transpose(scores, shared.k, Tiles::warp_row(), shared.q);

    await_tiles<Tiles>();
    if (meets) {
      Products::add_with_transpose(gradients, shared.v, Tiles::warp_row(), shared.dy);
      softmax_backward(scores, gradients, shape, shared.mask, query,
                       [&](int, int j) { return shared.terms[Scores::column(j)]; });
    }
    const RoundedFragment probabilities(scores);
    if (meets) Products::add(k_sums, RoundedFragment(gradients), shared.q, k_slice);

    __syncthreads();
    query += Tiles::kStep;
    if (query >= queries.end) query = queries.begin, ++head;
    if (head < end_head)
      shared.q.template start_load<threads>(q, query, head * shape.key_size, shape.key_size);
    if (meets) Products::add(v_sums, probabilities, shared.dy, v_slice);
  }

  k_sums.for_each([&](float& sum, int, int) { sum *= shape.scale; });
  const auto store_both = [&](const auto& keys, const auto& values) {
    const int first_row = first_key + Tiles::warp_row();
    k_sums.store(keys, first_row, part * shape.key_size + k_slice, shape.key_size - k_slice);
    v_sums.store(values, first_row, part * shape.value_size + v_slice, shape.value_size - v_slice);
  };
  parts == 1 ? store_both(dk, dv) : store_both(dk_shares, dv_shares);
}

}  // namespace strata::cuda::fused
