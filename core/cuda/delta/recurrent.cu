// The gated delta rule as it is defined, token by token.
//
// The columns of a state do not depend on each other, so a few lanes walk each through all tokens. The
// backward pass does that in both directions, and saves the state and its gradient at intervals. Once u and
// dv are known the rows do not depend on each other either, and a thread for each row sums dq and dk.

#include <algorithm>
#include <bit>

#include "core/cuda/attention/mask.cuh"
#include "core/cuda/delta/delta.h"
#include "core/cuda/delta/gates.cuh"
#include "core/cuda/launch.cuh"
#include "core/cuda/pack.cuh"
#include "core/cuda/reduce.cuh"

namespace strata::cuda::delta::recurrent {
namespace {

constexpr int kWalkThreads = 128;
constexpr int kOwnKeys = 16;  // of a column, in each lane
constexpr int kPiece = 8;     // tokens whose states a thread of the gradients' kernel keeps at once

struct Shape {
  explicit Shape(const ops::DeltaShape& shape)
      : key_heads(static_cast<int>(shape.key_heads)),
        group(static_cast<int>(shape.value_heads / shape.key_heads)),
        key_size(static_cast<int>(shape.key_size)),
        value_size(static_cast<int>(shape.value_size)),
        lanes(static_cast<int>(std::bit_ceil<uint64_t>(divide_up(shape.key_size, kOwnKeys)))),
        interval(static_cast<int>(round_up(std::min(shape.key_size, shape.value_size), kPiece))) {
    STRATA_CHECK(shape.key_size <= ops::DeltaShape::kMostSize);
  }

  int key_heads, group, key_size, value_size;
  int lanes;     // that share a column
  int interval;  // in tokens, between saved states. So they take about as much room as the tokens' operands
};

// Of one token and value head.
struct Gate {
  float decay;  // 0 where a document starts
  float beta, q_scale, k_scale;
};

__device__ __forceinline__ Gate gate_of(const View<const float>& gates, int token, int head) {
  const Floats<4> values = load<4>(gates.row(token) + 4 * head);
  return {values[0], values[1], values[2], values[3]};
}

// A thread for each token and value head.
template <typename T>
__global__ void gates_kernel(View<const T> q, View<const T> k, View<const T> a, View<const T> b,
                             View<const T> a_log, View<const T> dt_bias, View<const int32_t> offsets,
                             Shape shape, bool continues, View<float> gates) {
  const auto [token, head] = pack_position(blockIdx.x, threadIdx.x, a.columns, 1);
  if (token >= a.rows) return;
  double q_squares = 0, k_squares = 0;
  for (int i = 0; i < shape.key_size; ++i) {
    const int64_t column = head / shape.group * shape.key_size + i;
    const float own_q = element(q, token, column), own_k = element(k, token, column);
    q_squares += own_q * own_q;
    k_squares += own_k * own_k;
  }
  const bool starts =
      document_of(static_cast<int>(token), offsets).begin == token && !(continues && token == 0);
  const float biased_a = element(a, token, head) + element(dt_bias, 0, head);
  store(gates.row(token) + 4 * head,
        Floats<4>{{starts ? 0 : expf(log_decay(element(a_log, 0, head), biased_a)),
                   logistic(element(b, token, head)),
                   unit_scale(static_cast<float>(q_squares)) / sqrtf(static_cast<float>(shape.key_size)),
                   unit_scale(static_cast<float>(k_squares))}});
}

using Keys = Floats<kOwnKeys>;

// A lane's part of one column of a state: every `lanes`-th key. Lanes past the last column have no keys.
struct Column {
  int index, head;  // among all heads' columns
  int first_key, lanes, key_end;
  int first_of_head;  // in q and k
  Keys own = {};

  __device__ __forceinline__ explicit Column(const Shape& shape) : lanes(shape.lanes) {
    const auto thread = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
    const bool exists = thread / lanes < shape.key_heads * shape.group * shape.value_size;
    index = exists ? thread / lanes : 0;
    head = index / shape.value_size;
    first_key = thread % lanes;
    key_end = exists ? shape.key_size : 0;
    first_of_head = head / shape.group * shape.key_size;
  }

  // Whether this lane writes the column's results.
  __device__ bool leads() const { return first_key == 0 && key_end > 0; }

  // Calls action(i, the key of own[i]).
  template <typename Action>
  __device__ __forceinline__ void for_each(const Action& action) const {
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) {
      if (first_key + i * lanes < key_end) action(i, first_key + i * lanes);
    }
  }

  template <typename T>
  __device__ __forceinline__ Keys keys_of(const View<const T>& x, int token) const {
    Keys keys = {};
    const T* from = x.row(token) + first_of_head;
    for_each([&](int i, int key) { keys[i] = static_cast<float>(from[key]); });
    return keys;
  }

  __device__ __forceinline__ float dot(const Keys& keys) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) sum += own[i] * keys[i];
    return warp_reduce(sum, Add{}, lanes);
  }

  __device__ __forceinline__ void add(const Keys& keys, float factor) {
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) own[i] += keys[i] * factor;
  }

  __device__ __forceinline__ void scale(float factor) {
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) own[i] *= factor;
  }

  // saved: [intervals, columns * key_size]
  __device__ __forceinline__ void save(const View<float>& saved, int interval) const {
    for_each([&](int i, int key) { saved.row(interval)[int64_t{index} * key_end + key] = own[i]; });
  }
};

// It writes y, or for the backward pass u and the state before each interval.
template <typename T>
__global__ void __launch_bounds__(kWalkThreads)
    forward_kernel(View<const T> q, View<const T> k, View<const T> v, View<const float> gates,
                   View<const int32_t> offsets, Shape shape, View<float> state, View<T> y_or_u,
                   View<float> saved) {
  Column column(shape);
  const auto in_state = [&](int key) -> float& {
    return state.row(column.head * shape.key_size + key)[column.index % shape.value_size];
  };
  if (state.data != nullptr) column.for_each([&](int i, int key) { column.own[i] = in_state(key); });
  const int leaves_state = state.data != nullptr ? offsets.data[1] - 1 : -1;
  const bool saves = saved.data != nullptr;

  for (int t = 0; t < v.rows; ++t) {
    if (saves && t % shape.interval == 0) column.save(saved, t / shape.interval);
    const Gate gate = gate_of(gates, t, column.head);
    const Keys key = column.keys_of(k, t), query = saves ? Keys{} : column.keys_of(q, t);
    column.scale(gate.decay);
    const float u = gate.beta * (element(v, t, column.index) - gate.k_scale * column.dot(key));
    column.add(key, gate.k_scale * u);
    const float result = saves ? u : gate.q_scale * column.dot(query);
    if (column.leads()) y_or_u.row(t)[column.index] = static_cast<T>(result);
    if (t == leaves_state) column.for_each([&](int i, int key) { in_state(key) = column.own[i]; });
  }
}

// It writes dv, and the gradient of the state after each interval.
template <typename T>
__global__ void __launch_bounds__(kWalkThreads)
    reverse_kernel(View<const T> q, View<const T> k, View<const T> dy, View<const float> gates, Shape shape,
                   View<T> dv, View<float> saved) {
  Column column(shape);
  for (int t = static_cast<int>(dy.rows) - 1; t >= 0; --t) {
    if (t + 1 == dy.rows || (t + 1) % shape.interval == 0) column.save(saved, t / shape.interval);
    const Gate gate = gate_of(gates, t, column.head);
    const Keys key = column.keys_of(k, t);
    column.add(column.keys_of(q, t), gate.q_scale * element(dy, t, column.index));
    const float result = gate.beta * gate.k_scale * column.dot(key);
    column.add(key, -gate.k_scale * result);
    column.scale(gate.decay);
    if (column.leads()) dv.row(t)[column.index] = static_cast<T>(result);
  }
}

// The gradients of a piece of tokens, with a thread for each key. For each element of its row, a thread
// catches up from the saved state, goes forward through the piece, and comes back. That moves the saved
// gradient from the piece's end to its start.
template <typename T>
__device__ __forceinline__ void piece_gradients(const View<const T>& q, const View<const T>& k,
                                                const View<const T>& u, const View<const T>& dy,
                                                const View<const T>& dv, const View<const float>& gates,
                                                const View<const float>& states, const View<float>& dstates,
                                                const Shape& shape, int first, const View<T>& dq,
                                                const View<T>& dk, const View<float>& gate_terms) {
  const auto key_head = static_cast<int>(blockIdx.x % shape.key_heads), key = static_cast<int>(threadIdx.x);
  const int tokens = min(kPiece, static_cast<int>(q.rows) - first), interval = first / shape.interval;
  const int own = key_head * shape.key_size + key, first_head = key_head * shape.group;
  const bool exists = key < shape.key_size;

  // These q and k are scaled.
  float own_q[kPiece] = {}, own_k[kPiece] = {}, own_dq[kPiece] = {}, own_dk[kPiece] = {};
  for (int head = first_head; head < first_head + shape.group; ++head) {
    float decay[kPiece] = {}, dlog_decay[kPiece] = {}, dv_dot_u[kPiece] = {};
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      if (!exists || i >= tokens) continue;
      const Gate gate = gate_of(gates, first + i, head);
      decay[i] = gate.decay;
      own_q[i] = gate.q_scale * element(q, first + i, own);
      own_k[i] = gate.k_scale * element(k, first + i, own);
    }
    for (int column = head * shape.value_size; exists && column < (head + 1) * shape.value_size; ++column) {
      const int64_t at = int64_t{column} * shape.key_size + key;
      float state = states.row(interval)[at], dstate = dstates.row(interval)[at];
      for (int t = interval * shape.interval; t < first; ++t) {
        const Gate gate = gate_of(gates, t, head);
        state = state * gate.decay + gate.k_scale * element(k, t, own) * element(u, t, column);
      }
      float decayed[kPiece], own_u[kPiece];
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        own_u[i] = i < tokens ? element(u, first + i, column) : 0;
        decayed[i] = state * decay[i];
        state = decayed[i] + own_k[i] * own_u[i];
      }
#pragma unroll
      for (int i = kPiece - 1; i >= 0; --i) {
        if (i >= tokens) continue;
        const float own_dy = element(dy, first + i, column), own_dv = element(dv, first + i, column);
        own_dq[i] += (decayed[i] + own_k[i] * own_u[i]) * own_dy;
        dstate += own_q[i] * own_dy;
        own_dk[i] += dstate * own_u[i] - decayed[i] * own_dv;
        dstate -= own_k[i] * own_dv;
        dlog_decay[i] += dstate * decayed[i];
        dv_dot_u[i] += own_dv * own_u[i];
        dstate *= decay[i];
      }
      dstates.row(interval)[at] = dstate;
    }
    block_reduce_each(dlog_decay, Add{});
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      if (key != 0 || i >= tokens) continue;
      gate_terms.row(first + i)[head] = dlog_decay[i];
      gate_terms.row(first + i)[gate_terms.columns / 2 + head] = dv_dot_u[i];
    }
  }

  // A unit vector's gradient loses its part along the vector.
  float along_q[kPiece], along_k[kPiece];
#pragma unroll
  for (int i = 0; i < kPiece; ++i) {
    along_q[i] = own_q[i] * own_dq[i] * static_cast<float>(shape.key_size);
    along_k[i] = own_k[i] * own_dk[i];
  }
  block_reduce_each(along_q, Add{});
  block_reduce_each(along_k, Add{});
#pragma unroll
  for (int i = 0; i < kPiece; ++i) {
    if (!exists || i >= tokens) continue;
    const Gate gate = gate_of(gates, first + i, first_head);
    dq.row(first + i)[own] = static_cast<T>(gate.q_scale * (own_dq[i] - own_q[i] * along_q[i]));
    dk.row(first + i)[own] = static_cast<T>(gate.k_scale * (own_dk[i] - own_k[i] * along_k[i]));
  }
}

// A block for each interval and key head.
template <typename T>
__global__ void __launch_bounds__(ops::DeltaShape::kMostSize)
    gradients_kernel(View<const T> q, View<const T> k, View<const T> u, View<const T> dy, View<const T> dv,
                     View<const float> gates, View<const float> states, View<float> dstates, Shape shape,
                     View<T> dq, View<T> dk, View<float> gate_terms) {
  const auto begin = static_cast<int>(blockIdx.x / shape.key_heads * shape.interval);
  const int last = min(begin + shape.interval, static_cast<int>(q.rows)) - 1;
  for (int first = last / kPiece * kPiece; first >= begin; first -= kPiece)
    piece_gradients(q, k, u, dy, dv, gates, states, dstates, shape, first, dq, dk, gate_terms);
}

struct Buffers {
  Tensor gates, u, states, dstates;

  Buffers(const ops::DeltaShape& shape, int64_t tokens, DType dtype, bool backward, ScratchSpace& scratch)
      : gates(scratch.take(DType::f32, tokens, 4 * shape.value_heads)) {
    if (!backward) return;
    u = scratch.take(dtype, tokens, shape.value_heads * shape.value_size);
    for (Tensor* saved : {&states, &dstates})
      *saved = scratch.take(DType::f32, divide_up(tokens, Shape(shape).interval), u.columns * shape.key_size);
  }
};

Geometry lanes_for_columns(const Shape& shape, int64_t columns) {
  const dim3 block = block_of(columns * shape.lanes, kWalkThreads);
  return {grid_of(divide_up(columns * shape.lanes, block.x)), block};
}

// `op.y` receives u if states are saved.
void walk_forward(const ops::GatedDelta& op, const Buffers& buffers, cudaStream_t stream) {
  const Shape shape(op.shape);
  const ops::DeltaInputs& in = op.in;
  with_element(op.y.dtype, [&]<typename T>(Access<T, 1>) {
    launch("delta_gates", gates_kernel<T>, thread_per_pack(in.a.rows, in.a.columns, 1), stream, in.q, in.k,
           in.a, in.b, in.a_log, in.dt_bias, op.documents.offsets, shape, !op.state.empty(), buffers.gates);
    launch("delta_forward", forward_kernel<T>, lanes_for_columns(shape, in.v.columns), stream, in.q, in.k,
           in.v, buffers.gates, op.documents.offsets, shape, op.state, op.y, buffers.states);
  });
}

}  // namespace

void run(const ops::GatedDelta& op, ScratchSpace scratch, cudaStream_t stream) {
  walk_forward(op, Buffers(op.shape, op.y.rows, op.y.dtype, false, scratch), stream);
}

void run(const ops::GatedDeltaBackward& op, const Tensor& gate_terms, ScratchSpace scratch,
         cudaStream_t stream) {
  const Shape shape(op.shape);
  const Buffers buffers(op.shape, op.dy.rows, op.dy.dtype, true, scratch);
  walk_forward({op.shape, op.documents, op.in, buffers.u}, buffers, stream);
  const Geometry intervals{grid_of(buffers.states.rows * shape.key_heads),
                           block_of(shape.key_size, ops::DeltaShape::kMostSize)};
  with_element(op.dy.dtype, [&]<typename T>(Access<T, 1>) {
    launch("delta_reverse", reverse_kernel<T>, lanes_for_columns(shape, op.dy.columns), stream, op.in.q,
           op.in.k, op.dy, buffers.gates, shape, op.dv, buffers.dstates);
    launch("delta_gradients", gradients_kernel<T>, intervals, stream, op.in.q, op.in.k, buffers.u, op.dy,
           op.dv, buffers.gates, buffers.states, buffers.dstates, shape, op.dq, op.dk, gate_terms);
  });
}

int64_t scratch_bytes(const ops::DeltaShape& shape, int64_t tokens, DType dtype, bool backward) {
  ScratchSpace scratch;
  const Buffers buffers(shape, tokens, dtype, backward, scratch);
  return scratch.used_bytes();
}

void preload_kernels() {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    with_element(dtype, []<typename T>(Access<T, 1>) {
      preload(gates_kernel<T>);
      preload(forward_kernel<T>);
      preload(reverse_kernel<T>);
      preload(gradients_kernel<T>);
    });
  }
}

}  // namespace strata::cuda::delta::recurrent
