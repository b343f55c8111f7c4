#include <cublasLt.h>

#include <array>
#include <cmath>

#include "core/dtype.h"
#include "core/random.h"
#include "tests/emulator/fixture.h"

namespace strata::emulator {
namespace {

constexpr int64_t kRegionBytes = 64 << 10;
constexpr int64_t kBatchStep = 4096;
constexpr int64_t kTokens = 5, kInputs = 7, kOutputs = 37;

struct Operand {
  cudaDataType type = CUDA_R_32F;
  int64_t rows = 0, columns = 0, leading = 0;  // column-major
  int64_t offset_bytes = 0;                    // in the arena
  int64_t batch_step = kBatchStep;
};

struct Call {
  std::array<Operand, 4> operands;  // A, B, C and D
  int32_t operation_a = CUBLAS_OP_N;
  int32_t operation_b = CUBLAS_OP_N;
  float alpha = 1, beta = 0;
  bool bias = false;
  int32_t batches = 1;
  uint32_t reduction_schemes = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
  uint64_t promised_workspace_bytes = 1024;
  int64_t workspace_offset_bytes = 5 * kRegionBytes;
};

// The row-major y[T, O] = x[T, I] w[O, I]^T, whose rows have 3 elements of padding. `w_swapped` and
// `x_swapped` say that w is stored as [I, O] and x as [I, T].
Call linear(cudaDataType in, cudaDataType out, bool w_swapped = false, bool x_swapped = false) {
  const auto row_major = [](cudaDataType type, int64_t rows, int64_t columns, bool swapped, int region) {
    if (swapped) std::swap(rows, columns);
    return Operand{type, columns, rows, columns + 3, region * kRegionBytes};
  };
  return {
      .operands = {row_major(in, kOutputs, kInputs, w_swapped, 0),
                   row_major(in, kTokens, kInputs, x_swapped, 1), row_major(out, kTokens, kOutputs, false, 2),
                   row_major(out, kTokens, kOutputs, false, 3)},
      .operation_a = w_swapped ? CUBLAS_OP_N : CUBLAS_OP_T,
      .operation_b = x_swapped ? CUBLAS_OP_T : CUBLAS_OP_N};
}

class Cublas : public EmulatorTest {
 protected:
  static constexpr int64_t kBiasOffset = 4 * kRegionBytes;

  // A failure of any call lasts, so the last status tells.
  void multiply(const Call& call, cudaStream_t stream) {
    cublasLtHandle_t handle = nullptr;
    cublasLtCreate(&handle);
    cublasLtMatmulDesc_t description = nullptr;
    cublasLtMatmulDescCreate(&description, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    cublasLtMatmulDescSetAttribute(description, CUBLASLT_MATMUL_DESC_TRANSA, &call.operation_a, 4);
    cublasLtMatmulDescSetAttribute(description, CUBLASLT_MATMUL_DESC_TRANSB, &call.operation_b, 4);
    const uint32_t epilogue = call.bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
    cublasLtMatmulDescSetAttribute(description, CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue, 4);
    const void* bias = arena_ + kBiasOffset;
    cublasLtMatmulDescSetAttribute(description, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &bias, sizeof bias);

    std::array<cublasLtMatrixLayout_t, 4> layouts{};
    for (int i = 0; i < 4; ++i) {
      const Operand& operand = call.operands[i];
      cublasLtMatrixLayoutCreate(&layouts[i], operand.type, operand.rows, operand.columns, operand.leading);
      cublasLtMatrixLayoutSetAttribute(layouts[i], CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &call.batches, 4);
      cublasLtMatrixLayoutSetAttribute(layouts[i], CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                       &operand.batch_step, 8);
    }
    cublasLtMatmulPreference_t preference = nullptr;
    cublasLtMatmulPreferenceCreate(&preference);
    cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                         &call.promised_workspace_bytes, 8);
    cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                         &call.reduction_schemes, 4);

    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    cublasLtMatmulAlgoGetHeuristic(handle, description, layouts[0], layouts[1], layouts[2], layouts[3],
                                   preference, 1, &best, &found);
    const auto data = [&](int i) { return arena_ + call.operands[i].offset_bytes; };
    const cublasStatus_t status = cublasLtMatmul(
        handle, description, &call.alpha, data(0), layouts[0], data(1), layouts[1], &call.beta, data(2),
        layouts[2], data(3), layouts[3], &best.algo, arena_ + call.workspace_offset_bytes, 1024, stream);

    cublasLtMatmulPreferenceDestroy(preference);
    for (cublasLtMatrixLayout_t layout : layouts) cublasLtMatrixLayoutDestroy(layout);
    cublasLtMatmulDescDestroy(description);
    cublasLtDestroy(handle);
    if (status != CUBLAS_STATUS_SUCCESS) throw Error("{}", cublasLtGetStatusString(status));
  }

  std::string run(const Call& call) {
    return error_of([&] { multiply(call, stream_); });
  }

  static DType dtype_of(const Operand& operand) {
    return operand.type == CUDA_R_32F ? DType::f32 : DType::bf16;
  }

  // Small whole numbers, so that every sum is exact.
  void fill(const Operand& operand) {
    std::vector<float> values(2 * kBatchStep);
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = static_cast<int>(random_bits(operand.offset_bytes, i) % 7) - 3;
    encode_floats(values.data(), dtype_of(operand), 2 * kBatchStep, backing(arena_ + operand.offset_bytes));
  }

  // Reads the operand as the row-major matrix that it was made from.
  float element(const Operand& operand, int64_t batch, int64_t row, int64_t column, bool swapped = false) {
    if (swapped) std::swap(row, column);
    const int64_t index = batch * operand.batch_step + row * operand.leading + column;
    float value = 0;
    decode_floats(backing(arena_ + operand.offset_bytes + index * size_of(dtype_of(operand))),
                  dtype_of(operand), 1, &value);
    return value;
  }

  void expect_linear(const Call& call, bool w_swapped, bool x_swapped) {
    const Operand &w = call.operands[0], &x = call.operands[1], &c = call.operands[2], &y = call.operands[3];
    const Operand bias{.type = y.type, .offset_bytes = kBiasOffset};
    for (const Operand& operand : {w, x, c, bias}) fill(operand);
    std::vector<float> expected;
    for (int64_t i = 0; i < call.batches * kTokens * kOutputs; ++i) {
      const int64_t batch = i / kOutputs / kTokens, token = i / kOutputs % kTokens, out = i % kOutputs;
      float sum = 0;
      for (int64_t in = 0; in < kInputs; ++in) {
        sum += element(x, batch, token, in, x_swapped) * element(w, batch, out, in, w_swapped);
      }
      expected.push_back(call.alpha * sum + call.beta * element(c, batch, token, out) +
                         (call.bias ? element(bias, 0, 0, out) : 0));
    }
    ASSERT_EQ(run(call), "");
    for (int64_t i = 0; i < std::ssize(expected); ++i) {
      ASSERT_EQ(element(y, i / kOutputs / kTokens, i / kOutputs % kTokens, i % kOutputs), expected[i]) << i;
    }
  }

  std::byte* arena_ = reinterpret_cast<std::byte*>(fresh(6, kRegionBytes / 4).data);
};

TEST_F(Cublas, MatchesARowMajorReference) {
  for (const auto& [in, out] :
       {std::pair{CUDA_R_32F, CUDA_R_32F}, {CUDA_R_16BF, CUDA_R_16BF}, {CUDA_R_16BF, CUDA_R_32F}}) {
    for (int variant = 0; variant < 8; ++variant) {
      SCOPED_TRACE(variant);
      const bool w_swapped = (variant & 1) != 0, x_swapped = (variant & 2) != 0;
      Call call = linear(in, out, w_swapped, x_swapped);
      if (variant >= 4) {
        call.alpha = -2;
        call.beta = 3;
        call.bias = true;
        call.batches = 2;
        if (w_swapped) call.operands[0].batch_step = 0;
        if (x_swapped) call.operands[2] = call.operands[3];
      }
      expect_linear(call, w_swapped, x_swapped);
    }
  }
}

TEST_F(Cublas, IgnoresCWithoutBetaAndLeavesPaddingAlone) {
  const Call call = linear(CUDA_R_32F, CUDA_R_32F);
  fill(call.operands[0]);
  fill(call.operands[1]);
  ASSERT_EQ(run(call), "");
  EXPECT_FALSE(std::isnan(element(call.operands[3], 0, 0, kOutputs - 1)));
  EXPECT_TRUE(std::isnan(element(call.operands[3], 0, 0, kOutputs)));
}

TEST_F(Cublas, RefusesWhatTheManualForbids) {
  const Call good = linear(CUDA_R_16BF, CUDA_R_16BF);
  ASSERT_EQ(run(good), "");
  const std::pair<const char*, void (*)(Call&)> cases[] = {
      {"leading dimension of A is 6", [](Call& call) { call.operands[0].leading = kInputs - 1; }},
      {"leading dimension of D is 5", [](Call& call) { call.operands[3].leading = kTokens; }},
      {"past their allocation", [](Call& call) { call.operands[1].leading = kRegionBytes + 512; }},
      {"shapes do not agree", [](Call& call) { call.operation_a = CUBLAS_OP_N; }},
      {"the types must be", [](Call& call) { call.operands[0].type = CUDA_R_32F; }},
      {"the types must be", [](Call& call) { call.operands[2].type = CUDA_R_32F; }},
      {"the types must be", [](Call& call) { call = linear(CUDA_R_32F, CUDA_R_16BF); }},
      {"B aligned to 256 bytes, not 16", [](Call& call) { call.operands[1].offset_bytes += 16; }},
      {"2048 bytes of workspace", [](Call& call) { call.promised_workspace_bytes = 2048; }},
      {"workspace is not aligned", [](Call& call) { call.workspace_offset_bytes += 16; }},
      {"overlap", [](Call& call) { call.workspace_offset_bytes = 0; }},
      {"overlap", [](Call& call) { call.operands[3].offset_bytes = 0; }},
      {"overlap", [](Call& call) { call.batches = 2, call.operands[3].batch_step = 4; }},
      {"rounded to bf16", [](Call& call) { call.reduction_schemes = CUBLASLT_REDUCTION_SCHEME_MASK; }},
  };
  for (const auto& [message, spoil] : cases) {
    Call call = good;
    spoil(call);
    EXPECT_TRUE(mentions(run(call), {message}));
  }
}

TEST_F(Cublas, RefusesWhatTheManualForbidsInFp8) {
  Call good = linear(CUDA_R_8F_E4M3, CUDA_R_16BF);
  for (Operand& operand : good.operands) operand.rows = operand.columns = operand.leading = 32;
  ASSERT_EQ(run(good), "");
  const std::pair<const char*, void (*)(Call&)> cases[] = {
      {"TN form", [](Call& call) { call.operation_b = CUBLAS_OP_T; }},
      {"the types must be",
       [](Call& call) { call.operands[0].type = call.operands[1].type = CUDA_R_8F_E5M2; }},
      {"the types must be", [](Call& call) { call.operands[1].type = CUDA_R_16BF; }},
      {"16 bytes", [](Call& call) { call.operands[0].rows = call.operands[1].rows = 24; }},
      {"dimension of D", [](Call& call) { call.operands[3].leading = 36; }},
  };
  for (const auto& [message, spoil] : cases) {
    Call call = good;
    spoil(call);
    EXPECT_TRUE(mentions(run(call), {message}));
  }
}

TEST_F(Cublas, TwoStreamsCannotShareAWorkspace) {
  const Call first = linear(CUDA_R_32F, CUDA_R_32F);
  Call second = first;
  second.operands[3] = second.operands[2];
  const auto both = [&] {
    multiply(first, stream_);
    multiply(second, other_);
  };
  EXPECT_TRUE(mentions(error_of(both), {"missing stream wait"}));
  second.workspace_offset_bytes += 1024;
  EXPECT_EQ(error_of(both), "");
}

}  // namespace
}  // namespace strata::emulator
