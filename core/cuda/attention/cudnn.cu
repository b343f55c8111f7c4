#include "core/cuda/attention/cudnn.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "core/cuda/kernels/kernels.h"
#include "core/cuda/launch.cuh"

namespace strata::cuda::cudnn {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kLengthMultiple = 128;  // at other lengths, graphs without a padding mask have given NaN
constexpr int64_t kMostDocuments = 512;

// A packed graph is filled up with empty documents, which earlier versions do not support.
constexpr int kVersionForPacked = 92500;

struct Strides {
  int64_t of[kOperands];
};

// token_offsets: [documents + 1]. offsets: [operands, batch + 1], in elements from token 0.
// lengths: [batch]. Entries past the last document describe empty ones. One block.
__global__ void index_documents(View<const int32_t> token_offsets, Strides strides, View<int64_t> offsets,
                                View<int32_t> lengths) {
  const int64_t documents = token_offsets.columns - 1;
  const int32_t* start = token_offsets.data;
  for (int64_t index = threadIdx.x; index < offsets.columns; index += kThreads) {
    const int64_t token = start[index < documents ? index : documents];
#pragma unroll
    for (int operand = 0; operand < kOperands; ++operand)
      offsets.row(operand)[index] = token * strides.of[operand];
    if (index < lengths.columns)
      lengths.data[index] = index < documents ? start[index + 1] - start[index] : 0;
  }
}

// from: [batch * rows, columns]. to: [batch * columns, rows]. A thread for each element of `to`.
__global__ void transpose_each(View<const float> from, View<float> to) {
  const Position at = pack_position(blockIdx.x, threadIdx.x, to.columns, 1);
  if (at.row < to.rows)
    to.row(at.row)[at.column] =
        from.row(at.row / from.columns * to.columns + at.column)[at.row % from.columns];
}

// The bound on tokens that a packed graph is given.
int64_t token_slots(int64_t tokens) {
  return round_up(tokens, 1024);
}

struct Buffers {
  Tensor offsets, lengths;  // see index_documents
  Tensor by_head;           // a dense graph's log-sum-exp
  Tensor dq, dk, dv;        // what a packed graph writes instead of the outputs, if it cannot write those
  Tensor workspace;
};

// For up to `tokens`.
Buffers cut_buffers(const Problem& problem, int64_t tokens, ScratchSpace& scratch) {
  const ops::AttentionShape& shape = problem.shape;
  Buffers buffers;
  buffers.offsets = scratch.take(DType::f64, kOperands, kMostDocuments + 2);
  buffers.lengths = scratch.take(DType::i32, 1, kMostDocuments);
  buffers.by_head = scratch.take(DType::f32, tokens, shape.heads);

  // cuDNN states its workspace only for a compiled graph, so this is a bound, which `prepare` checks:
  // descriptors, and for backward fp32 sums of dq, of dk and dv for each query head, and of dy * y.
  int64_t floats = int64_t{1} << 20;
  if (problem.backward) {
    // For packed documents, cuDNN finds its sums of dq at q's offsets, so the two must share a stride.
    const ConstTensor& q = problem.operands[kQ];
    if (problem.operands[kDq].stride != q.stride)
      buffers.dq = scratch.take(DType::bf16, tokens, q.stride).slice_columns(0, q.columns);
    // Its workspace would grow with dk's and dv's strides, times the queries per key/value head.
    if (shape.heads != shape.kv_heads) {
      buffers.dk = scratch.take(DType::bf16, tokens, shape.kv_heads * shape.head_size);
      buffers.dv = scratch.take(DType::bf16, tokens, shape.kv_heads * shape.head_size);
    }
    const int64_t width = shape.heads * round_up(shape.head_size, 64);
    floats += token_slots(tokens) * (std::max(width, q.stride) + 2 * width + 4 * shape.heads);
  }
  buffers.workspace = scratch.take(DType::f32, 1, floats);
  return buffers;
}

// The problem as a graph of this layout sees it.
Problem through_buffers(Problem problem, Layout layout, const Buffers& buffers) {
  if (layout == Layout::dense) return problem;
  if (!buffers.dq.empty()) problem.operands[kDq] = buffers.dq;
  if (!buffers.dk.empty()) problem.operands[kDk] = buffers.dk;
  if (!buffers.dv.empty()) problem.operands[kDv] = buffers.dv;
  return problem;
}

// The graph for a micro-batch with room for this many whole sequences.
GraphShape graph_shape(const Problem& problem, Layout layout, int64_t sequences) {
  const ops::AttentionShape& shape = problem.shape;
  GraphShape graph{.backward = problem.backward,
                   .layout = layout,
                   .batch = sequences,
                   .length = problem.documents.max_length,
                   .heads = shape.heads,
                   .kv_heads = shape.kv_heads,
                   .head_size = shape.head_size,
                   .scale = shape.scale};
  if (layout == Layout::packed) {
    // Where documents are many more, attention is little work, and Strata's own wastes less on short ones.
    graph.batch = std::clamp<int64_t>(4 * sequences, 32, kMostDocuments);
    graph.length = round_up(graph.length, kLengthMultiple);
    graph.tokens = token_slots(problem.tokens());
  }
  graph.window = shape.window < graph.length ? shape.window : 0;
  for (int operand = 0; operand < kOperands; ++operand)
    graph.strides[operand] = problem.operands[operand].stride;
  graph.strides[kLogSumExp] = shape.heads;
  return graph;
}

bool has_only_whole_sequences(const Problem& problem) {
  const ops::Documents& documents = problem.documents;
  return documents.max_length % kLengthMultiple == 0 &&
         problem.tokens() == documents.count() * documents.max_length;
}

// Problem holds outputs as constant views too.
Tensor writable(const ConstTensor& x) {
  return {const_cast<std::byte*>(x.data), x.dtype, x.rows, x.columns, x.stride};
}

Arguments arguments_of(const Problem& problem, const Buffers& buffers) {
  Arguments arguments{.lengths = buffers.lengths.as<int32_t>(), .workspace = buffers.workspace.data};
  for (int operand = 0; operand < kOperands; ++operand) {
    arguments.operands[operand] = problem.operands[operand].data;
    arguments.offsets[operand] = buffers.offsets.slice_rows(operand, 1).as<int64_t>();
  }
  return arguments;
}

void launch_dense(Graph& graph, const GraphShape& shape, const Problem& problem, const Buffers& buffers,
                  const LaunchContext& context) {
  const Tensor by_token = writable(problem.operands[kLogSumExp]);
  const auto by_head =
      Tensor::matrix(buffers.by_head.data, DType::f32, shape.batch * shape.heads, shape.length);
  const auto transpose = [&](const Tensor& from, const Tensor& to) {
    launch("transpose_each", transpose_each, thread_per_pack(to.rows, to.columns, 1), context.stream, from,
           to);
  };
  Arguments arguments = arguments_of(problem, buffers);
  arguments.operands[kLogSumExp] = by_head.data;
  if (problem.backward) transpose(by_token, by_head);
  graph.launch(arguments, context.stream);
  if (!problem.backward) transpose(by_head, by_token);
}

void launch_packed(Graph& graph, const GraphShape& shape, const Problem& given, const Buffers& buffers,
                   const LaunchContext& context) {
  Strides strides{};
  std::ranges::copy(shape.strides, strides.of);
  launch("index_documents", index_documents, {grid_of(1), dim3(kThreads)}, context.stream,
         given.documents.offsets, strides, buffers.offsets.slice_columns(0, shape.batch + 1),
         buffers.lengths.slice_columns(0, shape.batch));
  const Problem problem = through_buffers(given, Layout::packed, buffers);
  graph.launch(arguments_of(problem, buffers), context.stream);
  for (const Operand output : {kDq, kDk, kDv}) {
    const ConstTensor &from = problem.operands[output], &to = given.operands[output];
    if (from.data != to.data) run(ops::Convert{from.slice_rows(0, to.rows), writable(to)}, context);
  }
}

}  // namespace

Problem::Problem(const ops::Attention& op)
    : shape(op.shape), documents(op.documents), operands{op.q, op.k, op.v, op.y, op.log_sum_exp} {}

Problem::Problem(const ops::AttentionBackward& op)
    : backward(true), shape(op.shape), documents(op.documents), operands{op.q,  op.k,           op.v,
                                                                         op.y,  op.log_sum_exp, op.dy,
                                                                         op.dq, op.dk,          op.dv} {}

Attention::Attention(std::shared_ptr<Library> library) : library_(std::move(library)) {
  preload(index_documents);
  preload(transpose_each);
}

std::string Attention::name() const {
  const int version = library_->version();
  return fmt::format("cuDNN {}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

std::string Attention::refusal(const ops::AttentionShape& shape, Layout layout) {
  if (!shape.is_plain()) return "cuDNN is not used for caps, sinks or values of another size";
  if (layout == Layout::packed) {
    // Elsewhere cuDNN pads each document to the longest, in time and memory, and refuses some strides.
    const int generation = library_->architecture() / 10;
    if (generation != 9 && generation != 10) return "cuDNN would pad them on this GPU";
    if (shape.head_size % 16 != 0) return "cuDNN would pad them at this size of head";
    if (library_->version() < kVersionForPacked) return "cuDNN takes them from version 9.25 on";
  }
  return probe(shape, layout);
}

// Asks for the backward graph, which is the more demanding, without compiling it. As in a model, q, k and v
// are columns of one matrix.
std::string Attention::probe(const ops::AttentionShape& shape, Layout layout) {
  const int64_t length = token_slots(shape.window + 1), width = shape.heads * shape.head_size;
  const Tensor joined =
      Tensor::matrix(nullptr, DType::bf16, length, width + 2 * shape.kv_heads * shape.head_size);
  const Tensor y = Tensor::matrix(nullptr, DType::bf16, length, width);
  const Problem problem(ops::AttentionBackward{
      shape, {.max_length = length}, joined, joined, joined, y, {}, y, joined, joined, joined});
  const GraphShape graph = graph_shape(problem, layout, 1);

  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] = refusals_.try_emplace(graph);
  try {
    if (is_new) library_->plan(graph);
  } catch (const Error& error) {
    entry->second = error.what();
  }
  return entry->second;
}

int64_t Attention::scratch_bytes(const Problem& problem) {
  const bool takes = (has_only_whole_sequences(problem) && refusal(problem.shape, Layout::dense).empty()) ||
                     refusal(problem.shape, Layout::packed).empty();
  ScratchSpace scratch;
  if (takes) cut_buffers(problem, problem.tokens(), scratch);
  return scratch.used_bytes();
}

std::string Attention::prepare(const Problem& problem) {
  if (!problem.shape.is_plain()) return {};
  const std::lock_guard lock(mutex_);
  Prepared& prepared = prepared_[graph_shape(problem, Layout::dense, 1)];
  if (prepared.tokens != problem.tokens()) prepared = {.tokens = problem.tokens()};
  ScratchSpace only_counting;
  const Buffers buffers = cut_buffers(problem, prepared.tokens, only_counting);
  const int64_t sequences = divide_up(problem.tokens(), problem.documents.max_length);

  for (const Layout layout : {Layout::dense, Layout::packed}) {
    if (layout == Layout::dense && !has_only_whole_sequences(problem)) continue;
    const GraphShape shape = graph_shape(through_buffers(problem, layout, buffers), layout, sequences);
    if (prepared.graphs.contains(shape) || !refusal(problem.shape, layout).empty()) continue;
    std::unique_ptr<Graph>& graph = prepared.graphs[shape];
    try {
      graph = library_->plan(shape);
      graph->compile();
      if (graph->workspace_bytes() > buffers.workspace.extent_bytes()) {
        throw Error("cuDNN asks for {} bytes of workspace and has {}", graph->workspace_bytes(),
                    buffers.workspace.extent_bytes());
      }
    } catch (const std::exception& error) {  // the front end throws its own kinds too
      graph.reset();
      prepared.failure = error.what();
    }
  }
  return prepared.failure;
}

bool Attention::launch(const Problem& problem, const LaunchContext& context) {
  const std::lock_guard lock(mutex_);
  const auto found = prepared_.find(graph_shape(problem, Layout::dense, 1));
  if (!problem.shape.is_plain() || found == prepared_.end() || problem.tokens() > found->second.tokens)
    return false;
  const Prepared& prepared = found->second;
  ScratchSpace needed;
  cut_buffers(problem, prepared.tokens, needed);
  if (needed.used_bytes() > std::ssize(context.scratch)) return false;

  const int64_t documents = problem.documents.count();
  for (const auto& [shape, graph] : prepared.graphs) {  // the dense one first
    if (!graph) continue;
    const bool dense = shape.layout == Layout::dense;
    if (dense ? documents != shape.batch || !has_only_whole_sequences(problem) : documents > shape.batch)
      continue;
    ScratchSpace scratch(context.scratch);
    (dense ? launch_dense : launch_packed)(*graph, shape, problem,
                                           cut_buffers(problem, prepared.tokens, scratch), context);
    return true;
  }
  return false;
}

}  // namespace strata::cuda::cudnn
