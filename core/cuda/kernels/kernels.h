#pragma once

// Every op but attention. `run` queues the op, whose operands are not empty. An op with no `scratch_bytes` of
// its own needs none.

#include <cstdint>

#include "core/cuda/context.h"
#include "core/ops.h"

namespace strata::cuda {

// linear.cpp
void run(const ops::Linear& op, const LaunchContext& context);
void run(const ops::LinearBackwardInput& op, const LaunchContext& context);
void run(const ops::LinearBackwardWeights& op, const LaunchContext& context);
int64_t scratch_bytes(const ops::Linear& op, const Gpu& gpu);
int64_t scratch_bytes(const ops::LinearBackwardInput& op, const Gpu& gpu);
int64_t scratch_bytes(const ops::LinearBackwardWeights& op, const Gpu& gpu);

// norm.cu
void run(const ops::Norm& op, const LaunchContext& context);
void run(const ops::NormBackward& op, const LaunchContext& context);
int64_t scratch_bytes(const ops::NormBackward& op, const Gpu& gpu);
void preload_norm();

// elementwise.cu
void run(const ops::Rope& op, const LaunchContext& context);
void run(const ops::Activation& op, const LaunchContext& context);
void run(const ops::ActivationBackward& op, const LaunchContext& context);
void preload_elementwise();

// embedding.cu
void run(const ops::Embedding& op, const LaunchContext& context);
void run(const ops::EmbeddingBackward& op, const LaunchContext& context);
int64_t scratch_bytes(const ops::EmbeddingBackward& op, const Gpu& gpu);
void preload_embedding();

// cross_entropy.cu
void run(const ops::CrossEntropy& op, const LaunchContext& context);
void preload_cross_entropy();

// cross_entropy_part.cu
void run(const ops::SoftmaxPart& op, const LaunchContext& context);
void run(const ops::CrossEntropyPart& op, const LaunchContext& context);
void preload_cross_entropy_part();

// sums.cu
void run(const ops::Sum& op, const LaunchContext& context);
int64_t scratch_bytes(const ops::Sum& op, const Gpu& gpu);
void preload_sums();

// totals[column] (+)= the sum of x[:, column], in fp32 and in a fixed order.
void sum_columns(const ConstTensor& x, const Tensor& totals, bool accumulate, ScratchSpace scratch,
                 cudaStream_t stream);
int64_t sum_columns_scratch_bytes(int64_t rows, int64_t columns);

// weights.cu
void run(const ops::AdamW& op, const LaunchContext& context);
void run(const ops::Convert& op, const LaunchContext& context);
void run(const ops::Add& op, const LaunchContext& context);
void run(const ops::Zero& op, const LaunchContext& context);
void preload_weights();
cudaError_t try_loading_a_kernel();  // fails on a GPU that the plug-in was not built for

}  // namespace strata::cuda
