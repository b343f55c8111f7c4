#include "core/cuda/attention/tiled.h"

#include "core/cuda/attention/tiled_kernels.cuh"
#include "core/cuda/attention/tiles.h"
#include "core/cuda/blas.h"
#include "core/cuda/launch.cuh"
#include "core/cuda/pack.cuh"

namespace strata::cuda {
namespace {

// One row-major matrix per key/value head: the first, and the elements from each to the next.
struct Input {
  ConstTensor first;
  int64_t step = 0;
};

struct Output {
  Tensor first;
  int64_t step = 0;

  operator Input() const { return {first, step}; }
};

enum class Form : uint8_t {
  a_b,                 // c = a b
  a_b_transposed,      // c = a b^T
  add_a_transposed_b,  // c += a^T b
};

// The operands of one tile, and the products between them.
class TileWork {
 public:
  TileWork(const ops::AttentionShape& shape, const Tile& tile, int64_t tokens, Blas& blas)
      : shape_(shape), tile_(tile), tokens_(tokens), group_(shape.heads / shape.kv_heads), blas_(blas) {}

  Output queries(const Tensor& grouped) const {
    return {grouped.slice_rows(tile_.first_query * group_, tile_.queries * group_),
            tokens_ * group_ * grouped.columns};
  }

  // Of `x`, which is in `grouped` too unless that is empty.
  Input queries(const ConstTensor& x, const Tensor& grouped) const {
    if (!grouped.empty()) return queries(grouped);
    const int64_t size = x.columns / shape_.heads;
    return {x.slice_rows(tile_.first_query, tile_.queries).slice_columns(0, size), size};
  }

  Input keys(const ConstTensor& k) const {
    const int64_t size = k.columns / shape_.kv_heads;
    return {k.slice_rows(tile_.first_key, tile_.keys).slice_columns(0, size), size};
  }

  Output key_sums(const Tensor& sums) const {
    return {sums.slice_rows(tile_.first_key, tile_.keys), tokens_ * sums.columns};
  }

  // [heads * queries, keys] at the start of `buffer`.
  Tensor all_scores(const Tensor& buffer) const {
    const int64_t stride = round_up(tile_.keys, kKeyMultiple);
    STRATA_CHECK(shape_.heads * tile_.queries * stride <= buffer.elements());
    return {buffer.data, buffer.dtype, shape_.heads * tile_.queries, tile_.keys, stride};
  }

  Output scores(const Tensor& buffer) const {
    const Tensor first = all_scores(buffer).slice_rows(0, tile_.queries * group_);
    return {first, first.rows * first.stride};
  }

  Geometry warp_per_row() const {
    return {grid_of(divide_up(shape_.heads * tile_.queries, tiled::kRowsPerBlock)), dim3(tiled::kThreads)};
  }

  void multiply(Form form, const Input& a, const Input& b, const Output& c) const {
    const bool adds = form == Form::add_a_transposed_b;
    blas_.multiply({.a = a.first,
                    .transpose_a = adds,
                    .b = b.first,
                    .transpose_b = form == Form::a_b_transposed,
                    .c = adds ? c.first : Tensor{},
                    .d = c.first,
                    .batch = {shape_.kv_heads, a.step, b.step, c.step}},
                   {});
  }

 private:
  ops::AttentionShape shape_;
  Tile tile_;
  int64_t tokens_;
  int64_t group_;
  Blas& blas_;
};

Geometry block_per_token(int64_t tokens) {
  return {grid_of(tokens), dim3(tiled::kThreads)};
}

template <typename T>
void group_heads(const ConstTensor& x, const Tensor& grouped, int64_t group, cudaStream_t stream) {
  if (grouped.empty()) return;
  launch("group_heads", tiled::group_heads<T>, block_per_token(x.rows), stream, x, grouped,
         static_cast<int>(group));
}

template <typename From, typename To>
void ungroup_heads(const Tensor& grouped, const Tensor& x, int64_t group, cudaStream_t stream) {
  launch("ungroup_heads", tiled::ungroup_heads<From, To>, block_per_token(x.rows), stream, grouped, x,
         static_cast<int>(group));
}

template <typename T>
void run(const ops::Attention& op, const TiledBuffers& buffers, const LaunchContext& context) {
  const int64_t group = op.shape.heads / op.shape.kv_heads;
  group_heads<T>(op.q, buffers.q, group, context.stream);
  for (const Tile& tile : cut_tiles(op.shape, op.documents)) {
    const TileWork work(op.shape, tile, op.q.rows, context.blas);
    work.multiply(Form::a_b_transposed, work.queries(op.q, buffers.q), work.keys(op.k),
                  work.scores(buffers.scores));
    launch("attention_softmax", tiled::softmax<T>, work.warp_per_row(), context.stream,
           work.all_scores(buffers.scores), op.sinks, op.documents.offsets, tile, op.shape,
           work.all_scores(buffers.probabilities), op.log_sum_exp);
    work.multiply(Form::a_b, work.scores(buffers.probabilities), work.keys(op.v),
                  work.queries(buffers.result));
  }
  ungroup_heads<T, T>(buffers.result, op.y, group, context.stream);
}

template <typename T>
void run(const ops::AttentionBackward& op, const TiledBuffers& buffers, const LaunchContext& context) {
  const int64_t group = op.shape.heads / op.shape.kv_heads;
  group_heads<T>(op.q, buffers.q, group, context.stream);
  group_heads<T>(op.dy, buffers.dy, group, context.stream);
  for (const Tensor& sums : {buffers.dk, buffers.dv}) {
    check(cudaMemsetAsync(sums.data, 0, sums.extent_bytes(), context.stream), "attention");
  }
  for (const Tile& tile : cut_tiles(op.shape, op.documents)) {
    const TileWork work(op.shape, tile, op.q.rows, context.blas);
    const Input q = work.queries(op.q, buffers.q);
    const Input dy = work.queries(op.dy, buffers.dy);
    const Input dscores = work.scores(buffers.dscores);
    work.multiply(Form::a_b_transposed, q, work.keys(op.k), work.scores(buffers.scores));
    work.multiply(Form::a_b_transposed, dy, work.keys(op.v), work.scores(buffers.dprobabilities));
    launch("attention_softmax_backward", tiled::softmax_backward<T>, work.warp_per_row(), context.stream,
           work.all_scores(buffers.scores), work.all_scores(buffers.dprobabilities), op.log_sum_exp, op.sinks,
           op.documents.offsets, tile, op.shape, work.all_scores(buffers.probabilities),
           work.all_scores(buffers.dscores));
    work.multiply(Form::a_b, dscores, work.keys(op.k), work.queries(buffers.result));
    work.multiply(Form::add_a_transposed_b, dscores, q, work.key_sums(buffers.dk));
    work.multiply(Form::add_a_transposed_b, work.scores(buffers.probabilities), dy,
                  work.key_sums(buffers.dv));
  }
  ungroup_heads<T, T>(buffers.result, op.dq, group, context.stream);
  ungroup_heads<float, T>(buffers.dk, op.dk, 1, context.stream);
  ungroup_heads<float, T>(buffers.dv, op.dv, 1, context.stream);
}

template <typename AnyAttention>
void run_in_dtype(const AnyAttention& op, const LaunchContext& context) {
  ScratchSpace scratch(context.scratch);
  const TiledBuffers buffers = cut_buffers(op, scratch);
  with_element(op.q.dtype, [&]<typename T>(Access<T, 1>) { run<T>(op, buffers, context); });
}

template <typename T>
void preload_dtype() {
  preload(tiled::group_heads<T>);
  preload(tiled::ungroup_heads<T, T>);
  preload(tiled::ungroup_heads<float, T>);
  preload(tiled::softmax<T>);
  preload(tiled::softmax_backward<T>);
}

}  // namespace

void preload_tiled() {
  preload_dtype<float>();
  preload_dtype<Bf16>();
}

void launch_tiled(const ops::Attention& op, const LaunchContext& context) {
  run_in_dtype(op, context);
}

void launch_tiled(const ops::AttentionBackward& op, const LaunchContext& context) {
  run_in_dtype(op, context);
}

}  // namespace strata::cuda
