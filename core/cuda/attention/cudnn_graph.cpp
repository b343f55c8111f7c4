#include "core/cuda/attention/cudnn_graph.h"

#include <cudnn_frontend.h>

#include <unordered_map>

#include "core/error.h"

namespace strata::cuda::cudnn {
namespace {

namespace fe = cudnn_frontend;
using TensorNode = std::shared_ptr<fe::graph::Tensor_attributes>;

// The numbers by which a graph knows its tensors.
constexpr int64_t operand_id(int operand) {
  return 1 + operand;
}
constexpr int64_t offsets_id(int operand) {
  return 1 + kOperands + operand;
}
constexpr int64_t kQueryLengthsId = 1 + 2 * kOperands;
constexpr int64_t kKeyLengthsId = kQueryLengthsId + 1;

void check(cudnnStatus_t status, const char* what) {
  if (status != CUDNN_STATUS_SUCCESS)
    throw Error("cuDNN failed in {}: {}", what, cudnnGetErrorString(status));
}

void check(fe::error_t status, const char* what) {
  if (status.is_bad()) throw Error("cuDNN failed in {}: {}", what, status.get_message());
}

class AttentionGraph : public Graph {
 public:
  AttentionGraph(cudnnHandle_t handle, const GraphShape& shape) : handle_(handle), shape_(shape) {
    graph_.set_io_data_type(fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    if (shape.backward) {
      add_backward();
    } else {
      add_forward();
    }
    check(graph_.validate(), "checking attention");
    check(graph_.build_operation_graph(handle), "checking attention");
    check(graph_.create_execution_plans({fe::HeurMode_t::A}), "planning attention");
    check(graph_.check_support(), "planning attention");
  }

  void compile() override {
    check(graph_.build_plans(), "compiling attention");
    check(graph_.get_workspace_size(workspace_bytes_), "sizing attention");
  }

  int64_t workspace_bytes() const override { return workspace_bytes_; }

  void launch(const Arguments& arguments, cudaStream_t stream) override {
    std::unordered_map<int64_t, void*> pointers;
    for (int operand = 0; operand < (shape_.backward ? kOperands : kDy); ++operand) {
      pointers[operand_id(operand)] = const_cast<void*>(arguments.operands[operand]);
      if (shape_.layout == Layout::packed)
        pointers[offsets_id(operand)] = const_cast<int64_t*>(arguments.offsets[operand]);
    }
    if (shape_.layout == Layout::packed) {
      pointers[kQueryLengthsId] = pointers[kKeyLengthsId] = const_cast<int32_t*>(arguments.lengths);
    }
    check(cudnnSetStream(handle_, stream), "cudnnSetStream");
    check(graph_.execute(handle_, pointers, arguments.workspace), "attention");
  }

 private:
  TensorNode index_vector(int64_t id, int64_t count, fe::DataType_t type) {
    return graph_.tensor(fe::graph::Tensor_attributes()
                             .set_uid(id)
                             .set_dim({count, 1, 1, 1})
                             .set_stride({1, 1, 1, 1})
                             .set_data_type(type));
  }

  // cuDNN's axes are (document, head, token, element).
  void describe(fe::graph::Tensor_attributes& tensor, Operand operand) {
    const int64_t stride = shape_.strides[operand];
    tensor.set_uid(operand_id(operand));
    if (operand == kLogSumExp) {
      tensor.set_dim({shape_.batch, shape_.heads, shape_.length, 1}).set_data_type(fe::DataType_t::FLOAT);
      if (shape_.layout == Layout::packed) {
        tensor.set_stride({shape_.length * stride, 1, stride, 1});
      } else {
        tensor.set_stride({shape_.heads * shape_.length, shape_.length, 1, 1});
      }
    } else {
      const bool is_kv = operand == kK || operand == kV || operand == kDk || operand == kDv;
      tensor.set_dim({shape_.batch, is_kv ? shape_.kv_heads : shape_.heads, shape_.length, shape_.head_size})
          .set_stride({shape_.length * stride, shape_.head_size, stride, 1});
    }
    if (shape_.layout == Layout::packed) {
      tensor.set_ragged_offset(index_vector(offsets_id(operand), shape_.batch + 1, fe::DataType_t::INT64));
    }
  }

  TensorNode input(Operand operand) {
    fe::graph::Tensor_attributes tensor;
    describe(tensor, operand);
    return graph_.tensor(tensor);
  }

  void output(const TensorNode& tensor, Operand operand) { describe(tensor->set_output(true), operand); }

  template <typename Attributes>
  Attributes masked_attention() {
    Attributes attributes;
    attributes.set_attn_scale(shape_.scale)
        .set_diagonal_alignment(fe::DiagonalAlignment_t::TOP_LEFT)
        .set_diagonal_band_right_bound(0);
    if (shape_.window > 0) attributes.set_diagonal_band_left_bound(static_cast<int>(shape_.window));
    if (shape_.layout == Layout::packed) {
      attributes.set_padding_mask(true)
          .set_seq_len_q(index_vector(kQueryLengthsId, shape_.batch, fe::DataType_t::INT32))
          .set_seq_len_kv(index_vector(kKeyLengthsId, shape_.batch, fe::DataType_t::INT32));
    }
    return attributes;
  }

  void add_forward() {
    auto attributes = masked_attention<fe::graph::SDPA_attributes>();
    attributes.set_generate_stats(true);
    const auto [y, log_sum_exp] = graph_.sdpa(input(kQ), input(kK), input(kV), attributes);
    output(y, kY);
    output(log_sum_exp, kLogSumExp);
  }

  void add_backward() {
    auto attributes = masked_attention<fe::graph::SDPA_backward_attributes>();
    if (shape_.layout == Layout::packed) {
      attributes.set_max_total_seq_len_q(shape_.tokens).set_max_total_seq_len_kv(shape_.tokens);
    }
    const auto [dq, dk, dv] = graph_.sdpa_backward(input(kQ), input(kK), input(kV), input(kY), input(kDy),
                                                   input(kLogSumExp), attributes);
    output(dq, kDq);
    output(dk, kDk);
    output(dv, kDv);
  }

  cudnnHandle_t handle_;
  GraphShape shape_;
  fe::graph::Graph graph_;
  int64_t workspace_bytes_ = 0;
};

class Handle : public Library {
 public:
  explicit Handle(int architecture) : architecture_(architecture) {
    check(cudnnCreate(&handle_), "cudnnCreate");
  }
  ~Handle() override { cudnnDestroy(handle_); }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;

  int version() const override { return static_cast<int>(cudnnGetVersion()); }
  int architecture() const override { return architecture_; }

  // The front end returns most failures, but throws some.
  std::unique_ptr<Graph> plan(const GraphShape& shape) override {
    try {
      return std::make_unique<AttentionGraph>(handle_, shape);
    } catch (const std::exception& error) {
      throw Error("{}", error.what());
    }
  }

 private:
  int architecture_;
  cudnnHandle_t handle_ = nullptr;
};

}  // namespace

extern "C" __attribute__((visibility("default"))) Library* strata_open_cudnn_2(int architecture) {
  return new Handle(architecture);
}

}  // namespace strata::cuda::cudnn
