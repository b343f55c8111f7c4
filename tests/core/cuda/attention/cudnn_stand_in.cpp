#include "tests/core/cuda/attention/cudnn_stand_in.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "core/conformance/reference.h"
#include "core/cuda/check.h"
#include "tests/emulator/emulator.h"

namespace strata::cuda::cudnn {
namespace {

using conformance::Expected;
using conformance::Matrix;

template <typename T>
T* on_host(const void* device) {
  return reinterpret_cast<T*>(emulator::backing(device));
}

// One document of a launch.
class Document {
 public:
  Document(const GraphShape& shape, const Arguments& arguments, int64_t index)
      : shape_(shape),
        arguments_(arguments),
        index_(index),
        length_(packed() ? on_host<int32_t>(arguments.lengths)[index] : static_cast<int32_t>(shape.length)) {
    STRATA_CHECK(length_ <= shape.length);
  }

  // `garbage` is added to each result.
  void attend(double garbage) const {
    if (length_ == 0) return;
    const Matrix q = read(kQ, shape_.heads);
    const auto results = conformance::reference::attention(
        {shape_.heads, shape_.kv_heads, shape_.head_size, shape_.window, shape_.scale}, DType::bf16,
        {length_},
        {q,
         read(kK, shape_.kv_heads),
         read(kV, shape_.kv_heads),
         {},
         shape_.backward ? read(kDy, shape_.heads) : q});
    for (int64_t token = 0; token < length_; ++token) {
      for (int64_t head = 0; head < shape_.heads; ++head) {
        const auto right = static_cast<float>(results.log_sum_exp(token, head).value);
        if (!shape_.backward) log_sum_exp(token, head) = right;
        if (!(std::abs(log_sum_exp(token, head) - right) < 1e-3)) garbage = NAN;
      }
    }
    if (!shape_.backward) return write(kY, results.y, garbage);
    write(kDq, results.dq, garbage);
    write(kDk, results.dk, garbage);
    write(kDv, results.dv, garbage);
  }

 private:
  bool packed() const { return shape_.layout == Layout::packed; }

  int64_t start(Operand operand) const {
    return packed() ? on_host<int64_t>(arguments_.offsets[operand])[index_]
                    : index_ * shape_.length * shape_.strides[operand];
  }

  uint16_t* row(Operand operand, int64_t token) const {
    return on_host<uint16_t>(arguments_.operands[operand]) + start(operand) + token * shape_.strides[operand];
  }

  float& log_sum_exp(int64_t token, int64_t head) const {
    const int64_t within = packed() ? token * shape_.heads + head : head * shape_.length + token;
    return on_host<float>(arguments_.operands[kLogSumExp])[start(kLogSumExp) + within];
  }

  Matrix read(Operand operand, int64_t heads) const {
    Matrix x(length_, heads * shape_.head_size);
    for (int64_t token = 0; token < length_; ++token)
      std::transform(row(operand, token), row(operand, token) + x.columns, &x(token, 0), bf16_to_float);
    return x;
  }

  void write(Operand operand, const Expected& x, double garbage) const {
    for (int64_t token = 0; token < length_; ++token) {
      for (int64_t i = 0; i < x.columns; ++i)
        row(operand, token)[i] = float_to_bf16(static_cast<float>(x(token, i).value + garbage));
    }
  }

  const GraphShape& shape_;
  const Arguments& arguments_;
  int64_t index_;
  int32_t length_;
};

class StandInGraph final : public Graph {
 public:
  StandInGraph(StandIn& library, const GraphShape& shape) : library_(library), shape_(shape) {}

  void compile() override {
    if (library_.fails_to_compile) throw Error("cuDNN failed in compiling attention");
    ++library_.compilations;
  }

  int64_t workspace_bytes() const override { return 0; }

  void launch(const Arguments& arguments, cudaStream_t stream) override {
    check(cudaStreamSynchronize(stream), "cuDNN's stand-in");
    ++library_.launches[shape_.layout];
    // Documents of no tokens are supported from 9.25 on. Earlier versions take them, and may give NaN.
    const bool is_unsupported =
        shape_.layout == Layout::packed && library_.version() < 92500 &&
        std::ranges::count(std::span(on_host<int32_t>(arguments.lengths), shape_.batch), 0) > 0;
    for (int64_t index = 0; index < shape_.batch; ++index)
      Document(shape_, arguments, index).attend(is_unsupported ? NAN : 0);
  }

 private:
  StandIn& library_;
  GraphShape shape_;
};

}  // namespace

std::unique_ptr<Graph> StandIn::plan(const GraphShape& shape) {
  const bool ampere_kernels = architecture_ / 10 == 8 || architecture_ / 10 == 12;
  if (shape.layout == Layout::packed && architecture_ < 90 && version_ < 91801)
    throw Error("ragged offsets need Hopper, or cuDNN 9.18.1");
  if (shape.layout == Layout::packed && ampere_kernels && shape.backward)
    throw Error("ragged statistics are not supported on this GPU");
  if (shape.backward && shape.head_size > (architecture_ == 90 ? 256 : 128))
    throw Error("a head of {} is too large", shape.head_size);
  return std::make_unique<StandInGraph>(*this, shape);
}

}  // namespace strata::cuda::cudnn
