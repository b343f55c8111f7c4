#include "core/cuda/attention/fused.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <exception>
#include <map>
#include <mutex>
#include <vector>

#include "core/cuda/attention/batches.h"
#include "core/cuda/attention/cudnn_graph.h"
#include "core/cuda/attention/fused_kernels.cuh"
#include "core/cuda/launch.cuh"

namespace strata::cuda {
namespace {

using cudnn::GraphShape;
using cudnn::Layout;

// An op of either direction.
struct Problem {
  bool backward = false;
  ops::AttentionShape shape;
  ops::Documents documents;
  std::array<ConstTensor, cudnn::kOperands> operands;

  int64_t tokens() const { return operands[cudnn::kQ].rows; }
};

Problem problem_of(const ops::Attention& op) {
  return {false, op.shape, op.documents, {op.q, op.k, op.v, op.y, op.statistics}};
}

Problem problem_of(const ops::AttentionBackward& op) {
  return {true, op.shape, op.documents, {op.q, op.k, op.v, op.y, op.statistics, op.dy, op.dq, op.dk, op.dv}};
}

// cuDNN moves 16 bytes at a time, and does not itself check that it may.
bool is_aligned(const Problem& problem) {
  return std::all_of(problem.operands.begin(), problem.operands.end(), [](const ConstTensor& operand) {
    return reinterpret_cast<uintptr_t>(operand.data) % 16 == 0 &&
           (operand.dtype == DType::f32 || operand.stride % 8 == 0);
  });
}

struct Buffers {
  Tensor offsets, lengths;  // see index_documents
  Tensor statistics;        // by head, unless packed
  Tensor dq, dk, dv;        // what cuDNN writes instead of the outputs, if it cannot write those
  Tensor workspace;
};

Buffers cut_buffers(const Problem& problem, ScratchSpace& scratch) {
  const ops::AttentionShape& shape = problem.shape;
  const int64_t slots = token_slots(problem.tokens());
  Buffers buffers;
  buffers.offsets = scratch.take(DType::f64, cudnn::kOperands, kMostDocumentsPerBatch + 2);
  buffers.lengths = scratch.take(DType::i32, 1, kMostDocumentsPerBatch);
  buffers.statistics = scratch.take(DType::f32, slots, shape.heads);

  // cuDNN states its workspace only for a compiled graph, so this is a bound, which every launch checks:
  // descriptors, and for backward fp32 sums of dq, of dk and dv for each query head, and of dy * y.
  int64_t floats = int64_t{1} << 20;
  if (problem.backward) {
    // For uneven documents, cuDNN 9.19 finds its sums of dq at q's offsets, so the two must share a stride.
    const ConstTensor& q = problem.operands[cudnn::kQ];
    if (problem.operands[cudnn::kDq].stride != q.stride) {
      buffers.dq = scratch.take(DType::bf16, q.rows, q.stride).slice_columns(0, q.columns);
    }
    // Its workspace would grow with dk's and dv's strides, times the queries per key/value head.
    if (shape.heads != shape.kv_heads) {
      buffers.dk = scratch.take(DType::bf16, q.rows, shape.kv_heads * shape.head_size);
      buffers.dv = scratch.take(DType::bf16, q.rows, shape.kv_heads * shape.head_size);
    }
    const int64_t width = shape.heads * round_up(shape.head_size, 64);
    floats += slots * (std::max(width, q.stride) + 2 * width + 4 * shape.heads);
  }
  buffers.workspace = scratch.take(DType::f32, 1, floats);
  return buffers;
}

GraphShape graph_shape(const Problem& problem, const Batch& batch) {
  const ops::AttentionShape& shape = problem.shape;
  GraphShape graph{.backward = problem.backward,
                   .layout = batch.layout,
                   .batch = batch.graph_batch,
                   .length = batch.graph_length,
                   .tokens = problem.backward ? batch.graph_tokens : 0,
                   .heads = shape.heads,
                   .kv_heads = shape.kv_heads,
                   .head_size = shape.head_size,
                   .window = shape.window < batch.graph_length ? shape.window : 0,
                   .scale = shape.scale};
  for (int operand = 0; operand < cudnn::kOperands; ++operand) {
    graph.strides[operand] = problem.operands[operand].stride;
  }
  graph.strides[cudnn::kStatistics] = shape.heads;
  return graph;
}

Geometry blocks(int64_t count) {
  return {grid_of(count), dim3(fused::kThreads)};
}

// Problem holds outputs as constant views too.
Tensor writable(const ConstTensor& x) {
  return {const_cast<std::byte*>(x.data), x.dtype, x.rows, x.columns, x.stride};
}

void launch_batch(cudnn::Graph& graph, const Problem& problem, const Batch& batch, const Buffers& buffers,
                  cudaStream_t stream) {
  const ConstTensor token_offsets =
      problem.documents.offsets.slice_columns(batch.first_document, batch.documents + 1);
  cudnn::Arguments arguments{.lengths = buffers.lengths.as<int32_t>(), .workspace = buffers.workspace.data};
  const GraphShape shape = graph_shape(problem, batch);
  fused::Strides strides{};
  for (int operand = 0; operand < cudnn::kOperands; ++operand) {
    arguments.operands[operand] = problem.operands[operand].data;
    arguments.offsets[operand] = buffers.offsets.slice_rows(operand, 1).as<int64_t>();
    strides.of[operand] = shape.strides[operand];
  }
  if (batch.layout != Layout::dense) {
    launch("index_documents", fused::index_documents, blocks(1), stream, token_offsets, strides,
           buffers.offsets.slice_columns(0, batch.graph_batch + 1),
           buffers.lengths.slice_columns(0, batch.graph_batch));
  }
  if (batch.layout == Layout::packed) return graph.launch(arguments, stream);

  const ConstTensor& by_token = problem.operands[cudnn::kStatistics];
  const auto by_head = Tensor::matrix(buffers.statistics.data, DType::f32, batch.graph_batch * shape.heads,
                                      batch.graph_length);
  arguments.operands[cudnn::kStatistics] = by_head.data;
  if (problem.backward) {
    launch("statistics_by_head", fused::statistics_by_head, blocks(by_head.rows), stream, token_offsets,
           by_token, by_head);
  }
  graph.launch(arguments, stream);
  if (!problem.backward) {
    launch("statistics_by_token", fused::statistics_by_token, blocks(batch.documents * shape.heads), stream,
           token_offsets, by_head, writable(by_token));
  }
}

void copy_rows(const ConstTensor& from, const ConstTensor& to, cudaStream_t stream) {
  const int64_t size = size_of(from.dtype);
  check(cudaMemcpy2DAsync(writable(to).data, to.stride * size, from.data, from.stride * size,
                          from.columns * size, from.rows, cudaMemcpyDeviceToDevice, stream),
        "attention");
}

class CudnnAttention : public FusedAttention {
 public:
  CudnnAttention() : library_(cudnn::open_library()) {
    int device = 0;
    check(cudaGetDevice(&device), "cudaGetDevice");
    check(cudaDeviceGetAttribute(&architecture_, cudaDevAttrComputeCapabilityMajor, device), "attention");
    preload(fused::index_documents);
    preload(fused::statistics_by_token);
    preload(fused::statistics_by_head);
  }

  std::string name() const override { return "cuDNN " + library_->version(); }

  std::string refusal(const ops::AttentionShape& shape, DType dtype) override {
    if (dtype != DType::bf16) return "cuDNN takes only bf16";
    const std::lock_guard lock(mutex_);
    const auto [entry, is_new] =
        refusals_.try_emplace({shape.heads, shape.kv_heads, shape.head_size, shape.window});
    if (is_new) entry->second = probe(shape);
    return entry->second;
  }

  int64_t scratch_bytes(const ops::Attention& op) override { return scratch_bytes(problem_of(op)); }
  int64_t scratch_bytes(const ops::AttentionBackward& op) override { return scratch_bytes(problem_of(op)); }

  bool launch(const ops::Attention& op, const LaunchContext& context) override {
    return run(problem_of(op), context);
  }
  bool launch(const ops::AttentionBackward& op, const LaunchContext& context) override {
    return run(problem_of(op), context);
  }

 private:
  static int64_t scratch_bytes(const Problem& problem) {
    ScratchSpace scratch;
    cut_buffers(problem, scratch);
    return scratch.used_bytes();
  }

  // The front end ignores the bound on tokens, and refuses packed statistics, on other GPUs and head sizes.
  Layout uneven_layout(const ops::AttentionShape& shape) const {
    return (architecture_ == 9 || architecture_ == 10) && shape.head_size % 16 == 0 ? Layout::packed
                                                                                    : Layout::padded;
  }

  // Asks for the most demanding graph, backward over uneven documents, without compiling it.
  std::string probe(const ops::AttentionShape& shape) {
    Problem problem{.backward = true, .shape = shape};
    for (ConstTensor& operand : problem.operands) operand.stride = shape.heads * shape.head_size;
    const int64_t length = token_slots(shape.window + 1);
    const Batch batch{
        .layout = uneven_layout(shape), .graph_batch = 2, .graph_length = length, .graph_tokens = length};
    try {
      library_->plan(graph_shape(problem, batch));
      return {};
    } catch (const Error& error) {
      return error.what();
    }
  }

  // Null if the graph cannot be had, which is said once for each.
  cudnn::Graph* graph_for(const GraphShape& shape, int64_t workspace_bytes) {
    const auto [entry, is_new] = graphs_.try_emplace(shape);
    std::unique_ptr<cudnn::Graph>& graph = entry->second;
    try {
      if (is_new) {
        graph = library_->plan(shape);
        graph->compile();
      }
      if (graph && graph->workspace_bytes() > workspace_bytes) {
        throw Error("cuDNN asks for {} bytes of workspace and has {}", graph->workspace_bytes(),
                    workspace_bytes);
      }
    } catch (const std::exception& error) {  // the front end throws its own kinds too
      graph.reset();
      fmt::print(stderr, "warning: {}. Batches of {} documents of up to {} tokens use tiled attention.\n",
                 error.what(), shape.batch, shape.length);
    }
    return graph.get();
  }

  bool run(const Problem& given, const LaunchContext& context) {
    if (!is_aligned(given)) return false;
    ScratchSpace scratch(context.scratch);
    const Buffers buffers = cut_buffers(given, scratch);
    const std::vector<Batch> batches = cut_batches(given.documents, uneven_layout(given.shape));

    Problem problem = given;
    if (batches[0].layout != Layout::dense) {
      if (!buffers.dq.empty()) problem.operands[cudnn::kDq] = buffers.dq;
      if (!buffers.dk.empty()) problem.operands[cudnn::kDk] = buffers.dk;
      if (!buffers.dv.empty()) problem.operands[cudnn::kDv] = buffers.dv;
    }

    const std::lock_guard lock(mutex_);
    std::vector<cudnn::Graph*> graphs;
    for (const Batch& batch : batches) {
      graphs.push_back(graph_for(graph_shape(problem, batch), buffers.workspace.extent_bytes()));
      if (graphs.back() == nullptr) return false;
    }
    for (size_t index = 0; index < batches.size(); ++index) {
      launch_batch(*graphs[index], problem, batches[index], buffers, context.stream);
    }
    for (const cudnn::Operand output : {cudnn::kDq, cudnn::kDk, cudnn::kDv}) {
      if (problem.operands[output].data == given.operands[output].data) continue;
      copy_rows(problem.operands[output], given.operands[output], context.stream);
    }
    return true;
  }

  std::unique_ptr<cudnn::Library> library_;
  int architecture_ = 0;  // the major compute capability
  std::mutex mutex_;
  std::map<std::array<int64_t, 4>, std::string> refusals_;
  std::map<GraphShape, std::unique_ptr<cudnn::Graph>> graphs_;
};

}  // namespace
}  // namespace strata::cuda

extern "C" __attribute__((visibility("default"))) strata::cuda::FusedAttention*
strata_open_fused_attention_v1() {
  return new strata::cuda::CudnnAttention();
}
