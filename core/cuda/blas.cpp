// cuBLAS is column-major, so it sees each of our matrices transposed. We ask it for d^T = b^T a^T: its A is
// our b, and its B is our a.

#include "core/cuda/blas.h"

#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <bit>
#include <compare>
#include <map>
#include <type_traits>

#include "core/cuda/arenas.h"
#include "core/cuda/check.h"

namespace strata::cuda {
namespace {

// Each token count brings new shapes. A plan that was forgotten is made again, and is the same.
constexpr size_t kMaxPlans = 4096;

void check_blas(cublasStatus_t status, const char* what) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw Error("cuBLAS failed in {}: {}.", what, cublasLtGetStatusString(status));
  }
}

template <typename Handle, auto destroy>
using Owned =
    std::unique_ptr<std::remove_pointer_t<Handle>, std::integral_constant<decltype(destroy), destroy>>;
using Library = Owned<cublasLtHandle_t, cublasLtDestroy>;
using Operation = Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy>;
using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
using Preference = Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy>;

template <typename T>
void set(const Operation& operation, cublasLtMatmulDescAttributes_t attribute, T value) {
  check_blas(cublasLtMatmulDescSetAttribute(operation.get(), attribute, &value, sizeof(T)),
             "cublasLtMatmulDescSetAttribute");
}

template <typename T>
void set(const Layout& layout, cublasLtMatrixLayoutAttribute_t attribute, T value) {
  check_blas(cublasLtMatrixLayoutSetAttribute(layout.get(), attribute, &value, sizeof(T)),
             "cublasLtMatrixLayoutSetAttribute");
}

template <typename T>
void set(const Preference& preference, cublasLtMatmulPreferenceAttributes_t attribute, T value) {
  check_blas(cublasLtMatmulPreferenceSetAttribute(preference.get(), attribute, &value, sizeof(T)),
             "cublasLtMatmulPreferenceSetAttribute");
}

// All that the choice of an algorithm may know of one matrix.
struct Operand {
  DType dtype;
  int64_t rows;
  int64_t columns;
  int64_t stride;
  int64_t step;
  uint32_t alignment;  // bytes

  auto operator<=>(const Operand&) const = default;
};

// No algorithm asks for more than 16 bytes. Stopping there keeps results independent of where a buffer lies.
uint32_t alignment_of(const ConstTensor& tensor, int64_t step) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(tensor.data) | step * size_of(tensor.dtype) | 16U;
  return static_cast<uint32_t>(bits & -bits);
}

Operand operand_of(const ConstTensor& tensor, int64_t step) {
  const int64_t stride = std::max(tensor.stride, tensor.columns);  // a single row's may be anything
  return {tensor.dtype, tensor.rows, tensor.columns, stride, step, alignment_of(tensor, step)};
}

struct Problem {
  Operand a, b, c, d;
  bool transpose_a;
  bool transpose_b;
  bool hides_scales;
  uint32_t bias_alignment;  // 0: no bias
  int64_t batches;
  uint64_t workspace_bytes;

  bool has_bias() const { return bias_alignment != 0; }
  auto operator<=>(const Problem&) const = default;
};

// Where it sees that beta is 1 and c is d, cuBLAS on Hopper rounds the product to d's dtype and has the
// memory add it. In bf16 that loses a small c. It cannot see scales that lie on the device. A c that lies
// apart gets the same treatment, so that the algorithm does not depend on where buffers are.
bool must_hide_scales(const Product& product) {
  const bool hides = !product.c.empty() && product.d.dtype == DType::bf16;
  STRATA_CHECK(!hides || product.scale == 1);
  return hides;
}

std::unique_ptr<Arena> one_on_device(cudaStream_t stream) {
  std::unique_ptr<Arena> one = allocate_device_arena(sizeof(float));
  for (std::byte* to = one->bytes().data(); const uint8_t byte : std::bit_cast<std::array<uint8_t, 4>>(1.0F))
    check(cudaMemsetAsync(to++, byte, 1, stream), "cudaMemsetAsync");
  check(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
  return one;
}

Problem problem_of(const Product& product, const ConstTensor& c, uint64_t workspace_bytes) {
  const Product::Batch batch = product.batch.count > 1 ? product.batch : Product::Batch{};
  Problem problem{.a = operand_of(product.a, batch.a_step),
                  .b = operand_of(product.b, batch.b_step),
                  .c = operand_of(c, batch.d_step),
                  .d = operand_of(product.d, batch.d_step),
                  .transpose_a = product.transpose_a,
                  .transpose_b = product.transpose_b,
                  .hides_scales = must_hide_scales(product),
                  .bias_alignment = product.bias.empty() ? 0 : alignment_of(product.bias, 0),
                  .batches = batch.count,
                  .workspace_bytes = workspace_bytes};
  if (problem.has_bias()) {  // it has no alignment setting of its own, and is read as the outputs are
    problem.c.alignment = std::min(problem.c.alignment, problem.bias_alignment);
    problem.d.alignment = std::min(problem.d.alignment, problem.bias_alignment);
  }
  return problem;
}

cudaDataType blas_type_of(DType dtype) {
  if (is_fp8(dtype)) return dtype == DType::e4m3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
  STRATA_CHECK(dtype == DType::f32 || dtype == DType::bf16);
  return dtype == DType::f32 ? CUDA_R_32F : CUDA_R_16BF;
}

Layout layout_of(const Operand& operand, int64_t batches) {
  cublasLtMatrixLayout_t handle = nullptr;
  check_blas(cublasLtMatrixLayoutCreate(&handle, blas_type_of(operand.dtype), operand.columns, operand.rows,
                                        operand.stride),
             "cublasLtMatrixLayoutCreate");
  Layout layout(handle);
  if (batches > 1) {
    set<int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batches));
    set<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, operand.step);
  }
  return layout;
}

// CUBLAS_COMPUTE_32F rules out TF32. FP8's fast accumulation, which never moves its sums to fp32, stays off.
Operation operation_of(const Problem& problem) {
  cublasLtMatmulDesc_t handle = nullptr;
  check_blas(cublasLtMatmulDescCreate(&handle, CUBLAS_COMPUTE_32F, CUDA_R_32F), "cublasLtMatmulDescCreate");
  Operation operation(handle);
  set<int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSA, problem.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
  set<int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSB, problem.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (problem.has_bias()) set<uint32_t>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
  if (problem.hides_scales)
    set<int32_t>(operation, CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE);
  return operation;
}

Preference preference_of(const Problem& problem) {
  cublasLtMatmulPreference_t handle = nullptr;
  check_blas(cublasLtMatmulPreferenceCreate(&handle), "cublasLtMatmulPreferenceCreate");
  Preference preference(handle);
  set<uint64_t>(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, problem.workspace_bytes);
  // The other schemes add the parts of a split sum in the output's dtype.
  set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.b.alignment);
  set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.a.alignment);
  set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem.c.alignment);
  set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem.d.alignment);
  return preference;
}

struct Plan {
  Operation operation;
  Layout a, b, c, d;
  cublasLtMatmulAlgo_t algorithm;
};

void bind_pointers(const Operation& operation, const Product& product) {
  if (!product.bias.empty())
    set<const void*>(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias.data);
  if (!is_fp8(product.a.dtype)) return;
  set<const void*>(operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, product.b_inverse_scale.data);
  set<const void*>(operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, product.a_inverse_scale.data);
}

Plan make_plan(const Library& library, const Problem& problem, const Product& product) {
  Plan plan{.operation = operation_of(problem),
            .a = layout_of(problem.a, problem.batches),
            .b = layout_of(problem.b, problem.batches),
            .c = layout_of(problem.c, problem.batches),
            .d = layout_of(problem.d, problem.batches)};
  bind_pointers(plan.operation, product);

  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      library.get(), plan.operation.get(), plan.b.get(), plan.a.get(), plan.c.get(), plan.d.get(),
      preference_of(problem).get(), 1, &best, &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) check_blas(status, "cublasLtMatmulAlgoGetHeuristic");
  if (status != CUBLAS_STATUS_SUCCESS || found == 0 || best.state != CUBLAS_STATUS_SUCCESS) {
    throw Error("cuBLAS has no algorithm that multiplies {} matrices of {} x {} and {} x {} into {}.",
                name_of(problem.a.dtype), problem.a.rows, problem.a.columns, problem.b.rows,
                problem.b.columns, name_of(problem.d.dtype));
  }
  plan.algorithm = best.algo;
  return plan;
}

}  // namespace

struct Blas::State {
  cudaStream_t stream;
  Library library;
  std::unique_ptr<Arena> one;
  std::map<Problem, Plan> plans;
};

Blas::Blas(cudaStream_t stream) {
  cublasLtHandle_t handle = nullptr;
  check_blas(cublasLtCreate(&handle), "cublasLtCreate");
  state_ = std::make_unique<State>(State{stream, Library(handle), one_on_device(stream), {}});
}

Blas::~Blas() = default;

void Blas::multiply(const Product& product, std::span<std::byte> workspace) {
  const ConstTensor c = product.c.empty() ? product.d : product.c;
  const Problem problem = problem_of(product, c, workspace.size());
  auto entry = state_->plans.find(problem);
  if (entry == state_->plans.end()) {
    if (state_->plans.size() == kMaxPlans) state_->plans.clear();
    entry = state_->plans.emplace(problem, make_plan(state_->library, problem, product)).first;
  }
  const Plan& plan = entry->second;

  bind_pointers(plan.operation, product);
  const float c_scale = product.c.empty() ? 0 : 1;
  const void* one = state_->one->bytes().data();
  const void *alpha = problem.hides_scales ? one : &product.scale,
             *beta = problem.hides_scales ? one : &c_scale;
  check_blas(
      cublasLtMatmul(state_->library.get(), plan.operation.get(), alpha, product.b.data, plan.b.get(),
                     product.a.data, plan.a.get(), beta, c.data, plan.c.get(), product.d.data, plan.d.get(),
                     &plan.algorithm, workspace.data(), workspace.size(), state_->stream),
      "cublasLtMatmul");
}

}  // namespace strata::cuda
