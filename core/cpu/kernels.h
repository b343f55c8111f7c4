#pragma once

// The CPU's kernel for each op. Each returns when its work is done.

#include <cstdint>
#include <span>

#include "core/cpu/workers.h"
#include "core/ops.h"

namespace strata::cpu {

// Runs ops for one stream, on that stream's thread.
class Kernels {
 public:
  Kernels(int threads, Bf16Products bf16_products)
      : threads_(threads), bf16_products_(bf16_products), pool_(threads) {}

  void run(const Op& op, std::span<std::byte> scratch);

  static int64_t scratch_bytes(const Op& op, int threads);

 private:
  int threads_;
  Bf16Products bf16_products_;
  ThreadPool pool_;
};

// Defines the `run` of ops::Name as `function`, which its file has compiled for each instruction set.
#define STRATA_DISPATCH_KERNEL(Name, function)            \
  HWY_EXPORT(function);                                   \
  void run(const ops::Name& op, const Workers& workers) { \
    HWY_DYNAMIC_DISPATCH(function)(op, workers);          \
  }

// linear.cpp
void run(const ops::Linear& op, const Workers& workers);
void run(const ops::LinearBackwardInput& op, const Workers& workers);
void run(const ops::LinearBackwardWeights& op, const Workers& workers);
void run(const ops::LoraShrink& op, const Workers& workers);
void run(const ops::LoraExpand& op, const Workers& workers);
int64_t scratch_bytes(const ops::Linear& op, int threads);
int64_t scratch_bytes(const ops::LinearBackwardInput& op, int threads);
int64_t scratch_bytes(const ops::LinearBackwardWeights& op, int threads);
int64_t scratch_bytes(const ops::LoraShrink& op, int threads);
int64_t scratch_bytes(const ops::LoraExpand& op, int threads);

// fp8.cpp
void run(const ops::RowMaxima& op, const Workers& workers);
void run(const ops::Fp8Cast& op, const Workers& workers);
void run(const ops::Fp8Product& op, const Workers& workers);
void run(const ops::SumColumns& op, const Workers& workers);
int64_t scratch_bytes(const ops::Fp8Product& op, int threads);

// router.cpp
void run(const ops::Route& op, const Workers& workers);
void run(const ops::RouteBackward& op, const Workers& workers);
void run(const ops::Balance& op, const Workers& workers);
void run(const ops::SortRoutes& op, const Workers& workers);
int64_t scratch_bytes(const ops::Route& op, int threads);
int64_t scratch_bytes(const ops::RouteBackward& op, int threads);

// grouped_linear.cpp
void run(const ops::GroupedLinear& op, const Workers& workers);
void run(const ops::GroupedLinearBackwardWeights& op, const Workers& workers);
int64_t scratch_bytes(const ops::GroupedLinear& op, int threads);
int64_t scratch_bytes(const ops::GroupedLinearBackwardWeights& op, int threads);

// expert_rows.cpp
void run(const ops::ExpertActivation& op, const Workers& workers);
void run(const ops::ExpertActivationBackward& op, const Workers& workers);
void run(const ops::CombineRoutes& op, const Workers& workers);
void run(const ops::ScaleRows& op, const Workers& workers);

// norm.cpp
void run(const ops::Norm& op, const Workers& workers);
void run(const ops::NormBackward& op, const Workers& workers);
int64_t scratch_bytes(const ops::NormBackward& op, int threads);

// attention.cpp
void run(const ops::Attention& op, const Workers& workers);
void run(const ops::AttentionBackward& op, const Workers& workers);
int64_t scratch_bytes(const ops::Attention& op, int threads);
int64_t scratch_bytes(const ops::AttentionBackward& op, int threads);

// cached_attention.cpp
void run(const ops::CachedAttention& op, const Workers& workers);
int64_t scratch_bytes(const ops::CachedAttention& op, int threads);

// convolution.cpp
void run(const ops::Convolution& op, const Workers& workers);
void run(const ops::ConvolutionBackward& op, const Workers& workers);
int64_t scratch_bytes(const ops::ConvolutionBackward& op, int threads);

// gated_delta.cpp
void run(const ops::GatedDelta& op, const Workers& workers);
int64_t scratch_bytes(const ops::GatedDelta& op, int threads);

// gated_delta_backward.cpp
void run(const ops::GatedDeltaBackward& op, const Workers& workers);
int64_t scratch_bytes(const ops::GatedDeltaBackward& op, int threads);

// activation.cpp
void run(const ops::SoftCap& op, const Workers& workers);
void run(const ops::Activation& op, const Workers& workers);
void run(const ops::ActivationBackward& op, const Workers& workers);

// cross_entropy.cpp
void run(const ops::CrossEntropy& op, const Workers& workers);
void run(const ops::SoftmaxPart& op, const Workers& workers);
void run(const ops::CrossEntropyPart& op, const Workers& workers);

// optimizer.cpp
void run(const ops::Sum& op, const Workers& workers);
void run(const ops::AdamW& op, const Workers& workers);
int64_t scratch_bytes(const ops::Sum& op, int threads);

// transport.cpp
void run(const ops::Compress& op, const Workers& workers);
void run(const ops::SumCompressed& op, const Workers& workers);

// elementwise.cpp
void run(const ops::Rope& op, const Workers& workers);
void run(const ops::RepeatHeads& op, const Workers& workers);
void run(const ops::Embedding& op, const Workers& workers);
void run(const ops::EmbeddingBackward& op, const Workers& workers);
void run(const ops::Convert& op, const Workers& workers);
void run(const ops::Add& op, const Workers& workers);
void run(const ops::Scale& op, const Workers& workers);
void run(const ops::Zero& op, const Workers& workers);

// sums (+)= the column sums of x. sums: [columns] fp32.
void sum_columns(const ConstTensor& x, const Tensor& sums, bool accumulate, const Workers& workers);

}  // namespace strata::cpu
