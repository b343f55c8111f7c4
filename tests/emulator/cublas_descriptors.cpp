// cuBLASLt's handles and descriptors. An attribute that is not emulated is refused, never ignored.

#include "tests/emulator/cublas_descriptors.h"

#include <bit>
#include <cstring>

using namespace strata::emulator;

struct cublasLtContext {};

namespace {

template <typename Handle, typename Contents>
cublasStatus_t create(Handle** handle, const Contents& contents) {
  *handle = reinterpret_cast<Handle*>(new Contents(contents));
  return CUBLAS_STATUS_SUCCESS;
}

template <typename Contents, typename Handle>
cublasStatus_t destroy(Handle* handle) {
  delete reinterpret_cast<Contents*>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

template <typename T>
void assign(T& field, const void* value, size_t bytes) {
  require(bytes == sizeof(T), "the attribute takes {} bytes, not {}", sizeof(T), bytes);
  std::memcpy(&field, value, bytes);
}

[[noreturn]] void refuse_attribute(int64_t attribute) {
  throw Fault(cudaErrorInvalidValue, "attribute {} is not emulated", attribute);
}

}  // namespace

const char* cublasLtGetStatusString(cublasStatus_t status) {
  return cudaGetErrorString(status == CUBLAS_STATUS_SUCCESS ? cudaSuccess : cudaErrorUnknown);
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  return status_of(call(__func__, [&](Machine& machine) {
    ++machine.counts.allocations;
    create(handle, cublasLtContext{});
  }));
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  return destroy<cublasLtContext>(handle);
}

// Like the real one, this checks nothing: a layout is judged when it is used.
cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t leading) {
  return create(layout, Layout{type, static_cast<int64_t>(rows), static_cast<int64_t>(columns), leading});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return destroy<Layout>(layout);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t handle,
                                                cublasLtMatrixLayoutAttribute_t attribute, const void* value,
                                                size_t bytes) {
  return status_of(call(__func__, [&](Machine&) {
    auto& layout = contents_of<Layout>(handle);
    if (attribute == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) return assign(layout.batches, value, bytes);
    if (attribute == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET)
      return assign(layout.batch_step, value, bytes);
    refuse_attribute(attribute);
  }));
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* description, cublasComputeType_t compute_type,
                                        cudaDataType_t scale_type) {
  return status_of(call(__func__, [&](Machine&) {
    require(compute_type == CUBLAS_COMPUTE_32F && scale_type == CUDA_R_32F,
            "only CUBLAS_COMPUTE_32F with fp32 scales is emulated");
    create(description, Description{});
  }));
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t description) {
  return destroy<Description>(description);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle,
                                              cublasLtMatmulDescAttributes_t attribute, const void* value,
                                              size_t bytes) {
  return status_of(call(__func__, [&](Machine&) {
    auto& description = contents_of<Description>(handle);
    if (attribute == CUBLASLT_MATMUL_DESC_TRANSA) return assign(description.operation_a, value, bytes);
    if (attribute == CUBLASLT_MATMUL_DESC_TRANSB) return assign(description.operation_b, value, bytes);
    if (attribute == CUBLASLT_MATMUL_DESC_EPILOGUE) return assign(description.epilogue, value, bytes);
    if (attribute == CUBLASLT_MATMUL_DESC_POINTER_MODE) return assign(description.pointer_mode, value, bytes);
    if (attribute == CUBLASLT_MATMUL_DESC_BIAS_POINTER) return assign(description.bias, value, bytes);
    if (attribute == CUBLASLT_MATMUL_DESC_A_SCALE_POINTER)
      return assign(description.factor_scales[0], value, bytes);
    if (attribute == CUBLASLT_MATMUL_DESC_B_SCALE_POINTER)
      return assign(description.factor_scales[1], value, bytes);
    refuse_attribute(attribute);
  }));
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return create(preference, Preference{});
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy<Preference>(preference);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t bytes) {
  return status_of(call(__func__, [&](Machine&) {
    auto& preference = contents_of<Preference>(handle);
    if (attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) {
      return assign(preference.workspace_bytes, value, bytes);
    }
    if (attribute == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) {
      return assign(preference.reduction_schemes, value, bytes);
    }
    const int operand = attribute - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
    if (operand < 0 || operand > 3) refuse_attribute(attribute);
    assign(preference.alignments[operand], value, bytes);
    require(std::has_single_bit(preference.alignments[operand]), "an alignment must be a power of two");
  }));
}
