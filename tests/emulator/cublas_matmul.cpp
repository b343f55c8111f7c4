// cuBLASLt's matrix product. The algorithm that it offers relies on everything the caller promised: all of
// the workspace, and all of the alignment.

#include <algorithm>
#include <cstring>
#include <span>

#include "core/random.h"
#include "tests/emulator/cublas_descriptors.h"
#include "tests/emulator/matmul.h"

using namespace strata;
using namespace strata::emulator;

namespace {

constexpr const char* kNames = "ABCD";

struct Problem {
  Description description;
  std::array<Layout, 4> layouts;  // of A, B, C and D

  bool transposed(int operand) const {
    return operand < 2 && (operand == 0 ? description.operation_a : description.operation_b) == CUBLAS_OP_T;
  }
  int64_t rows(int operand) const {
    return transposed(operand) ? layouts[operand].columns : layouts[operand].rows;
  }
  int64_t columns(int operand) const {
    return transposed(operand) ? layouts[operand].rows : layouts[operand].columns;
  }
  bool scales_on_device() const { return description.pointer_mode == CUBLASLT_POINTER_MODE_DEVICE; }
  bool has_bias() const { return description.epilogue == CUBLASLT_EPILOGUE_BIAS; }
  bool has_fp8() const { return layouts[0].type == CUDA_R_8F_E4M3 || layouts[0].type == CUDA_R_8F_E5M2; }
};

struct Algorithm {
  uint64_t problem_hash = 0;
  uint64_t workspace_bytes = 0;
  std::array<uint32_t, 4> alignments{};
  uint32_t bias_alignment = 0;
};
static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t));

using Pointers = std::array<const void*, 4>;

DType dtype_of(const Layout& layout) {
  if (layout.type == CUDA_R_8F_E4M3) return DType::e4m3;
  if (layout.type == CUDA_R_8F_E5M2) return DType::e5m2;
  return layout.type == CUDA_R_32F ? DType::f32 : DType::bf16;
}

uint64_t hash_of(const Problem& problem) {
  uint64_t hash = problem.transposed(0) + 2 * problem.transposed(1) + 4 * problem.has_bias() +
                  8 * problem.scales_on_device();
  for (const Layout& layout : problem.layouts) {
    for (const int64_t field : {int64_t{layout.type}, layout.rows, layout.columns, layout.leading,
                                int64_t{layout.batches}, layout.batch_step}) {
      hash = random_bits(hash, field);
    }
  }
  return hash;
}

void check_layout(const Layout& layout, char name) {
  require(layout.type == CUDA_R_32F || layout.type == CUDA_R_16BF || is_fp8(dtype_of(layout)),
          "{} is not fp32, bf16 or FP8", name);
  require(layout.rows > 0 && layout.columns > 0 && layout.batches > 0 && layout.batch_step >= 0,
          "{} is empty, or has a negative batch stride", name);
  require(layout.leading >= layout.rows, "the leading dimension of {} is {}, less than its {} rows", name,
          layout.leading, layout.rows);
}

// The manual's rules for FP8 with one scale for each matrix, on the cards that ask most.
void check_fp8(const Problem& problem, int architecture) {
  const auto& [a, b, c, d] = problem.layouts;
  require(architecture >= 89, "FP8 needs compute capability 8.9");
  require(is_fp8(dtype_of(a)) && is_fp8(dtype_of(b)) &&
              (a.type == CUDA_R_8F_E4M3 || b.type == CUDA_R_8F_E4M3) && c.type == d.type &&
              !is_fp8(dtype_of(d)),
          "the types must be E4M3 x E4M3, or that and E5M2, -> bf16 or fp32, with C as D");
  require(problem.transposed(0) && !problem.transposed(1), "FP8 needs the TN form");
  require(!problem.has_bias() || d.type == CUDA_R_16BF, "FP8 with a bf16 bias and an fp32 D is not emulated");
  for (int i = 0; i < 4; ++i) {
    const Layout& layout = problem.layouts[i];
    require((layout.rows | layout.leading) * size_of(dtype_of(layout)) % 16 == 0,
            "FP8 needs multiples of 16 bytes in the rows and the leading dimension of {}", kNames[i]);
  }
  for (const void* scale : problem.description.factor_scales)
    require(reinterpret_cast<uintptr_t>(scale) % 16 == 0, "a scale is not aligned to 16 bytes");
}

Problem checked_problem(const Machine& machine, cublasLtHandle_t handle, cublasLtMatmulDesc_t description,
                        const std::array<cublasLtMatrixLayout_t, 4>& layouts) {
  require(handle != nullptr, "the handle is null");
  Problem problem{.description = contents_of<Description>(description)};
  for (int i = 0; i < 4; ++i) {
    problem.layouts[i] = contents_of<Layout>(layouts[i]);
    check_layout(problem.layouts[i], kNames[i]);
    require(problem.layouts[i].batches == problem.layouts[0].batches, "the batch counts differ");
  }
  for (const int32_t operation : {problem.description.operation_a, problem.description.operation_b}) {
    require(operation == CUBLAS_OP_N || operation == CUBLAS_OP_T, "operation {} is not emulated", operation);
  }
  require(problem.has_bias() || problem.description.epilogue == CUBLASLT_EPILOGUE_DEFAULT,
          "epilogue {} is not emulated", problem.description.epilogue);
  require(problem.scales_on_device() || problem.description.pointer_mode == CUBLASLT_POINTER_MODE_HOST,
          "pointer mode {} is not emulated", problem.description.pointer_mode);

  const auto& [a, b, c, d] = problem.layouts;
  if (problem.has_fp8()) {
    check_fp8(problem, machine.settings.architecture);
  } else {
    require(a.type == b.type && c.type == d.type && (d.type == a.type || d.type == CUDA_R_32F),
            "the types must be fp32 x fp32 -> fp32, or bf16 x bf16 -> bf16 or fp32, with C as D");
    require(problem.description.factor_scales == Description().factor_scales, "only FP8 factors take scales");
  }
  require(problem.rows(0) == d.rows && problem.columns(0) == problem.rows(1) &&
              problem.columns(1) == d.columns && c.rows == d.rows && c.columns == d.columns,
          "the shapes do not agree: op(A) is {} x {}, op(B) {} x {}, C {} x {} and D {} x {}",
          problem.rows(0), problem.columns(0), problem.rows(1), problem.columns(1), c.rows, c.columns, d.rows,
          d.columns);
  return problem;
}

// The largest power of two, up to `limit`, that divides the address.
uint32_t alignment_of(const void* address, uint32_t limit) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(address) | limit;
  return static_cast<uint32_t>(bits & -bits);
}

void check_promises(const Problem& problem, const Algorithm& algorithm, const Pointers& pointers,
                    const void* workspace, size_t workspace_bytes) {
  require(algorithm.problem_hash == hash_of(problem), "the algorithm was chosen for another problem");
  require(workspace_bytes >= algorithm.workspace_bytes,
          "the heuristic was promised {} bytes of workspace, not {}", algorithm.workspace_bytes,
          workspace_bytes);
  require(workspace_bytes == 0 || alignment_of(workspace, 256) == 256,
          "the workspace is not aligned to 256 bytes");
  for (int i = 0; i < 4; ++i) {
    const auto needed = std::max<uint32_t>(algorithm.alignments[i],
                                           problem.has_fp8() ? 16 : size_of(dtype_of(problem.layouts[i])));
    require(alignment_of(pointers[i], needed) == needed,
            "the heuristic was promised {} aligned to {} bytes, not {}", kNames[i], needed,
            alignment_of(pointers[i], needed));
  }
  const uint32_t needed = algorithm.bias_alignment;
  require(!problem.has_bias() || alignment_of(problem.description.bias, needed) == needed,
          "the bias is less aligned than the one that the heuristic saw");
}

const std::byte* start_of(const Layout& layout, const void* data, int64_t batch) {
  return static_cast<const std::byte*>(data) + batch * layout.batch_step * size_of(dtype_of(layout));
}

Access access_of(const Layout& layout, const void* data, int64_t batch, bool writes) {
  const int64_t size = size_of(dtype_of(layout));
  return Access::matrix(start_of(layout, data, batch), layout.columns, layout.rows * size,
                        layout.leading * size, writes);
}

void require_apart(const Access& written, const Access& other) {
  if (!overlap(written, other)) return;
  throw Fault(cudaErrorInvalidValue, "it writes {}, which overlap another operand or batch: {}",
              describe(written), describe(other));
}

// Nothing that is written may overlap anything else, except that C may be D.
std::vector<Access> checked_accesses(const Problem& problem, const Pointers& pointers, bool reads_c,
                                     const Access& workspace) {
  const Layout& d = problem.layouts[3];
  const bool in_place = pointers[2] == pointers[3];
  require(!in_place || problem.layouts[2] == d, "C and D share an address but not a layout");
  std::vector<Access> accesses;
  if (problem.has_bias())
    accesses.push_back(Access::reading(problem.description.bias, d.rows * size_of(dtype_of(d))));
  for (const void* scale : problem.description.factor_scales) {
    if (scale != nullptr) accesses.push_back(Access::reading(scale, sizeof(float)));
  }
  std::vector<Access> outputs;
  for (int64_t batch = 0; batch < d.batches; ++batch) {
    for (int i = 0; i < (reads_c && !in_place ? 3 : 2); ++i) {
      accesses.push_back(access_of(problem.layouts[i], pointers[i], batch, false));
    }
    outputs.push_back(access_of(d, pointers[3], batch, true));
    if (batch > 0) require_apart(outputs.back(), outputs.front());  // the batches are evenly spaced
    require_apart(outputs.back(), workspace);
  }
  outputs.push_back(workspace);
  for (const Access& output : outputs) {
    for (const Access& input : accesses) require_apart(output, input);
  }
  accesses.insert(accesses.end(), outputs.begin(), outputs.end());
  return accesses;
}

// What cuBLAS does with its workspace is its own affair, and is left out.
Traffic traffic_of(const Problem& problem, bool reads_c) {
  const auto bytes_of = [](const Layout& layout) {
    return layout.rows * layout.columns * (layout.batch_step == 0 ? 1 : layout.batches) *
           size_of(dtype_of(layout));
  };
  const auto& [a, b, c, d] = problem.layouts;
  const int64_t bias_bytes = problem.has_bias() ? d.rows * size_of(dtype_of(d)) : 0;
  return {"cublasLtMatmul", bytes_of(a) + bytes_of(b) + (reads_c ? bytes_of(c) : 0) + bias_bytes,
          bytes_of(d)};
}

std::vector<Matmul> products_of(const Problem& problem, const Pointers& pointers, float alpha, float beta) {
  const Layout& d = problem.layouts[3];
  const Matrix bias{problem.has_bias() ? backing(problem.description.bias) : nullptr, dtype_of(d), 1, 0};
  // As cuBLAS 13.1 does on an H100.
  const bool rounds_before_c =
      !problem.scales_on_device() && beta == 1 && pointers[2] == pointers[3] && d.type == CUDA_R_16BF;
  std::vector<Matmul> products;
  for (int64_t batch = 0; batch < d.batches; ++batch) {
    const auto matrix = [&](int i) {
      const Layout& layout = problem.layouts[i];
      Matrix result{backing(start_of(layout, pointers[i], batch)), dtype_of(layout), 1, layout.leading};
      if (problem.transposed(i)) std::swap(result.row_step, result.column_step);
      return result;
    };
    products.push_back({d.rows, d.columns, problem.columns(0), alpha, beta, matrix(0), matrix(1),
                        beta != 0 ? matrix(2) : Matrix{}, bias, matrix(3), rounds_before_c});
  }
  return products;
}

}  // namespace

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t description,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference_handle, int requested,
                                              cublasLtMatmulHeuristicResult_t results[], int* found) {
  return status_of(call(__func__, [&](Machine& machine) {
    const Problem problem = checked_problem(machine, handle, description, {a, b, c, d});
    const auto& preference = contents_of<Preference>(preference_handle);
    require(requested > 0, "no algorithm was asked for");
    require(problem.layouts[3].type == CUDA_R_32F ||
                (preference.reduction_schemes & ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) == 0,
            "the reduction scheme mask lets partial sums be rounded to bf16");
    const Algorithm algorithm{
        hash_of(problem), preference.workspace_bytes, preference.alignments,
        alignment_of(problem.description.bias, std::min(16U, preference.alignments[3]))};
    results[0] = {.workspaceSize = algorithm.workspace_bytes, .state = CUBLAS_STATUS_SUCCESS};
    std::memcpy(&results[0].algo, &algorithm, sizeof algorithm);
    *found = 1;
  }));
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t description, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* chosen, void* workspace, size_t workspace_bytes,
                              cudaStream_t stream) {
  return status_of(call(__func__, [&](Machine& machine) {
    const Problem problem =
        checked_problem(machine, handle, description, {a_layout, b_layout, c_layout, d_layout});
    const Pointers pointers{a, b, c, d};
    require(chosen != nullptr, "without an algorithm, cuBLAS assumes operands aligned to 256 bytes");
    Algorithm algorithm;
    std::memcpy(static_cast<void*>(&algorithm), chosen, sizeof algorithm);
    check_promises(problem, algorithm, pointers, workspace, workspace_bytes);

    // Scales on the device are read at once, so they must be constants.
    const auto value_of = [&](const void* scale) {
      if (problem.scales_on_device()) machine.require_on_device(Access::reading(scale, sizeof(float)));
      return *reinterpret_cast<const float*>(backing(scale));
    };
    const float c_scale = value_of(beta);
    std::vector<Access> accesses = checked_accesses(
        problem, pointers, c_scale != 0, Access::writing(workspace, static_cast<int64_t>(workspace_bytes)));
    for (const Access& access : accesses) machine.require_on_device(access);

    std::vector<Matmul> products;
    if (!machine.settings.skip_products) products = products_of(problem, pointers, value_of(alpha), c_scale);

    // The factors' scales are read when the product runs.
    std::vector<const std::byte*> scales;
    for (const void* scale :
         std::span(problem.description.factor_scales).subspan(machine.settings.faulty_fp8 ? 1 : 0)) {
      if (scale != nullptr) scales.push_back(backing(scale));
    }

    // Spoiling the start of the workspace shows a caller that keeps something there. All of it would be slow.
    auto run = [products = std::move(products), scales, edge = machine.settings.edge_blocks,
                spoiled = backing(workspace), spoiled_bytes = std::min<size_t>(workspace_bytes, 64 << 10)] {
      if (spoiled_bytes > 0) std::memset(spoiled, kPoison, spoiled_bytes);
      for (Matmul product : products) {
        for (const std::byte* scale : scales) product.alpha *= *reinterpret_cast<const float*>(scale);
        multiply(product, edge);
      }
      return true;
    };
    ++machine.counts.launches;
    const Traffic traffic = traffic_of(problem, c_scale != 0);
    machine.enqueue(stream, {traffic.name, std::move(accesses), machine.counted(traffic, std::move(run))});
  }));
}
