#pragma once

// What each op of core/ops.h computes, written for reading, in double precision. Each result comes with the
// error that fp32 arithmetic can account for.

#include <cstdint>
#include <vector>

#include "core/conformance/matrix.h"
#include "core/ops.h"

namespace strata::conformance::reference {

Matrix transposed(const Matrix& x);

// x weight^T + bias + residual. The backward products are this one, on transposed operands.
Expected linear(const Matrix& x, const Matrix& weight, const Matrix& bias = {}, const Matrix& residual = {});
Expected column_sums(const Matrix& x);

Expected norm(ops::NormKind kind, double epsilon, const Matrix& x, const Matrix& weight, const Matrix& bias);

struct NormGradients {
  Expected dx, dweight, dbias;
};
NormGradients norm_backward(ops::NormKind kind, double epsilon, const Matrix& x, const Matrix& weight,
                            const Matrix& dy, const Matrix& dresidual);

Expected rope(const Matrix& x, const Matrix& positions, const Matrix& table, bool backward, int64_t head_size,
              bool adjacent = false);

struct AttentionResults {
  Expected y, log_sum_exp, dq, dk, dv, dsinks;
};
struct AttentionInputs {
  Matrix q, k, v, sinks, dy;
};
AttentionResults attention(const ops::AttentionShape& shape, DType dtype, const std::vector<int32_t>& lengths,
                           const AttentionInputs& in);

// Of the last token alone, over all tokens.
Expected cached_attention(const ops::AttentionShape& shape, DType dtype, const AttentionInputs& in);

Expected activation(ops::ActivationKind kind, const Matrix& x, int64_t width);
Expected activation_backward(ops::ActivationKind kind, const Matrix& x, const Matrix& dy);

// `initial` is added if it is there.
Expected embedding(const Matrix& ids, const Matrix& table, Range held, const Matrix& initial);
Expected embedding_backward(const Matrix& ids, const Matrix& dy, int64_t rows, Range held,
                            int32_t skipped_id);

struct CrossEntropyResults {
  Expected losses, dlogits;
};
CrossEntropyResults cross_entropy(const Matrix& logits, const Matrix& targets, int64_t classes,
                                  const Matrix& weights, double cap, double z_loss);
Expected soft_cap(const Matrix& x, double cap);

Expected sum(const Matrix& x, bool squares);

// In fp32, since the op is defined to the bit. Of the op's tensors, only the dtypes are read.
struct AdamWResults {
  Expected master, m, v;
};
AdamWResults adamw(const ops::AdamW& op, const Matrix& gradient, const Matrix& master, const Matrix& m,
                   const Matrix& v);

Expected add(const Matrix& x, const Matrix& y);
Expected exactly(const Matrix& x);

}  // namespace strata::conformance::reference
