#pragma once

// The ops of core/expert_ops.h, under the rules of ../kernels/kernels.h.

#include <cstdint>

#include "core/cuda/context.h"
#include "core/ops.h"

namespace strata::cuda {

// router.cu
void run(const ops::Route& op, const LaunchContext& context);
void run(const ops::RouteBackward& op, const LaunchContext& context);
void run(const ops::Balance& op, const LaunchContext& context);
int64_t scratch_bytes(const ops::Route& op, const Gpu& gpu);
int64_t scratch_bytes(const ops::RouteBackward& op, const Gpu& gpu);
void preload_router();

// sort.cu
void run(const ops::SortRoutes& op, const LaunchContext& context);
int64_t scratch_bytes(const ops::SortRoutes& op, const Gpu& gpu);
void preload_sort_routes();

// plain_products.cu, which tries the tensor cores first
void run(const ops::GroupedLinear& op, const LaunchContext& context);
void run(const ops::GroupedLinearBackwardWeights& op, const LaunchContext& context);
void preload_plain_products();

// tensor_products.cu. False, with nothing queued, for other ops and for operands that tensor cores do not
// take. A pair is a GroupedLinear and its activation, in either direction. dbias is left to the caller.
bool launch_on_tensor_cores(const ops::GroupedLinear& op, const LaunchContext& context);
bool launch_on_tensor_cores(const ops::GroupedLinearBackwardWeights& op, const LaunchContext& context);
bool launch_expert_pair(const Op& first, const Op& second, const LaunchContext& context);
int64_t scratch_bytes(const ops::GroupedLinear& op, const Gpu& gpu);
int64_t scratch_bytes(const ops::GroupedLinearBackwardWeights& op, const Gpu& gpu);
int64_t scratch_bytes(const ops::ExpertActivationBackward& op, const Gpu& gpu);
void preload_tensor_products(const Gpu& gpu);

// row_passes.cu
void run(const ops::ExpertActivation& op, const LaunchContext& context);
void run(const ops::ExpertActivationBackward& op, const LaunchContext& context);
void run(const ops::CombineRoutes& op, const LaunchContext& context);
void run(const ops::ScaleRows& op, const LaunchContext& context);
void preload_row_passes();

// Writes only op.d_weights. Each row of `dots` adds up to that row's sum of dy * f(x).
void finish_route_gradients(const ops::ExpertActivationBackward& op, const ConstTensor& dots,
                            const LaunchContext& context);

}  // namespace strata::cuda
