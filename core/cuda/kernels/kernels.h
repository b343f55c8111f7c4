#pragma once

// Every op but the attention of training and those of experts. `run` queues the op, whose operands are not
// empty. An op with no `scratch_bytes` of its own needs none.

#include <cstdint>

#include "core/cuda/context.h"
#include "core/ops.h"

namespace strata::cuda {

// linear.cpp
void run(const ops::Linear& op, const LaunchContext& context);
void run(const ops::LinearBackwardInput& op, const LaunchContext& context);
void run(const ops::LinearBackwardWeights& op, const LaunchContext& context);
void run(const ops::LoraShrink& op, const LaunchContext& context);
void run(const ops::LoraExpand& op, const LaunchContext& context);
int64_t scratch_bytes(const ops::Linear& op, const Gpu& gpu);
int64_t scratch_bytes(const ops::LinearBackwardInput& op, const Gpu& gpu);
int64_t scratch_bytes(const ops::LinearBackwardWeights& op, const Gpu& gpu);
int64_t scratch_bytes(const ops::LoraShrink& op, const Gpu& gpu);
int64_t scratch_bytes(const ops::LoraExpand& op, const Gpu& gpu);

// lora.cu: one kernel for what takes cuBLAS several. False, with nothing queued, for other ops and for
// operands that are better left to cuBLAS.
bool launch_lora(const ops::LoraShrink& op, const LaunchContext& context);
bool launch_lora(const ops::LoraExpand& op, const LaunchContext& context);
bool launch_lora_pair(const Op& first, const Op& second, const LaunchContext& context);
void preload_lora();

// fp8.cu
void run(const ops::RowMaxima& op, const LaunchContext& context);
void run(const ops::Fp8Cast& op, const LaunchContext& context);
void run(const ops::Fp8Product& op, const LaunchContext& context);
void run(const ops::SumColumns& op, const LaunchContext& context);
int64_t scratch_bytes(const ops::Fp8Product& op, const Gpu& gpu);
int64_t scratch_bytes(const ops::SumColumns& op, const Gpu& gpu);
void preload_fp8();

// In norm.cu and elementwise.cu: an op of either direction and the RowMaxima of its result, in one kernel.
// False, with nothing queued, for other ops and operands.
bool launch_norm_with_maxima(const Op& first, const Op& second, const LaunchContext& context);
bool launch_activation_with_maxima(const Op& first, const Op& second, const LaunchContext& context);

// norm.cu
void run(const ops::Norm& op, const LaunchContext& context);
void run(const ops::NormBackward& op, const LaunchContext& context);
int64_t scratch_bytes(const ops::NormBackward& op, const Gpu& gpu);
void preload_norm();

// A Norm and the Rope of its result, or the two in reverse, in one kernel that rounds as the two do. False,
// with nothing queued, for other ops and operands.
bool launch_norm_with_rope(const Op& first, const Op& second, const LaunchContext& context);

// elementwise.cu
void run(const ops::Rope& op, const LaunchContext& context);
void run(const ops::RepeatHeads& op, const LaunchContext& context);
void run(const ops::Activation& op, const LaunchContext& context);
void run(const ops::ActivationBackward& op, const LaunchContext& context);
void run(const ops::Scale& op, const LaunchContext& context);
void run(const ops::SoftCap& op, const LaunchContext& context);
void preload_elementwise();

// convolution.cu
void run(const ops::Convolution& op, const LaunchContext& context);
void run(const ops::ConvolutionBackward& op, const LaunchContext& context);
int64_t scratch_bytes(const ops::ConvolutionBackward& op, const Gpu& gpu);
void preload_convolution();

// gated_delta.cu
void run(const ops::GatedDelta& op, const LaunchContext& context);
void run(const ops::GatedDeltaBackward& op, const LaunchContext& context);
int64_t scratch_bytes(const ops::GatedDelta& op, const Gpu& gpu);
int64_t scratch_bytes(const ops::GatedDeltaBackward& op, const Gpu& gpu);
void preload_gated_delta();

// ../attention/cached.cu
void run(const ops::CachedAttention& op, const LaunchContext& context);
int64_t scratch_bytes(const ops::CachedAttention& op, const Gpu& gpu);
void preload_cached_attention();

// embedding.cu
void run(const ops::Embedding& op, const LaunchContext& context);
void run(const ops::EmbeddingBackward& op, const LaunchContext& context);
int64_t scratch_bytes(const ops::EmbeddingBackward& op, const Gpu& gpu);
void preload_embedding();

// cross_entropy.cu
void run(const ops::CrossEntropy& op, const LaunchContext& context);
void run(const ops::SoftmaxPart& op, const LaunchContext& context);
void run(const ops::CrossEntropyPart& op, const LaunchContext& context);
void preload_cross_entropy();

// sums.cu
void run(const ops::Sum& op, const LaunchContext& context);
int64_t scratch_bytes(const ops::Sum& op, const Gpu& gpu);
void preload_sums();

// [totals | more_totals][column] (+)= the sum of x[:, column], in fp32 and in a fixed order. Either may be
// empty.
void sum_columns(const ConstTensor& x, const Tensor& totals, const Tensor& more_totals, bool accumulate,
                 ScratchSpace scratch, cudaStream_t stream);
int64_t sum_columns_scratch_bytes(int64_t rows, int64_t columns);

// adamw8.cu
void run_with_8_bit_moments(const ops::AdamW& op, const LaunchContext& context);
void preload_adamw8();

// transport.cu. These need no more than a stream, so any kind of stream can run them.
void run_on(cudaStream_t stream, const ops::Compress& op);
void run_on(cudaStream_t stream, const ops::SumCompressed& op);
void preload_transport();

// weights.cu
void run(const ops::AdamW& op, const LaunchContext& context);
void run(const ops::Convert& op, const LaunchContext& context);
void run(const ops::Add& op, const LaunchContext& context);
void run(const ops::Zero& op, const LaunchContext& context);
void preload_weights();
cudaError_t try_loading_a_kernel();  // fails on a GPU that the plug-in was not built for

}  // namespace strata::cuda
