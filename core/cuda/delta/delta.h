#pragma once

// The two implementations of the gated delta rule, between which kernels/gated_delta.cu chooses.
//
// Both call u = sigmoid(b) (v - S^T unit(k)) a token's update. Their backward passes write dq, dk and dv, and
// leave the gates to the caller, in `gate_terms`: [T, 2 * value_heads] fp32, the gradient of each decay's
// logarithm, and then each dv . u.

#include "core/cuda/context.h"
#include "core/ops.h"

namespace strata::cuda::delta {

// Token by token, in fp32 arithmetic, for any operands.
namespace recurrent {

void run(const ops::GatedDelta& op, ScratchSpace scratch, cudaStream_t stream);
void run(const ops::GatedDeltaBackward& op, const Tensor& gate_terms, ScratchSpace scratch,
         cudaStream_t stream);
int64_t scratch_bytes(const ops::DeltaShape& shape, int64_t tokens, DType dtype, bool backward);
void preload_kernels();

}  // namespace recurrent

// 64 tokens at a time, on the tensor cores. Rows must be aligned, and there is no state to start from.
namespace chunked {

bool takes(const ops::DeltaShape& shape, DType dtype);
void run(const ops::GatedDelta& op, ScratchSpace scratch, cudaStream_t stream);
void run(const ops::GatedDeltaBackward& op, const Tensor& gate_terms, ScratchSpace scratch,
         cudaStream_t stream);
int64_t scratch_bytes(const ops::DeltaShape& shape, int64_t tokens, bool backward);
void preload_kernels();

}  // namespace chunked
}  // namespace strata::cuda::delta
