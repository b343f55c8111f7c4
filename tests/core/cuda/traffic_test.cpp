// Pins what a block launches and moves, so that a new pass over memory shows. Each figure is worked out from
// the shapes. After changing one, renew the table in docs/cuda.md.

#include <map>

#include "models/build_model.h"
#include "tests/core/cuda/unit_traffic.h"
#include "tests/support.h"

namespace strata {
namespace {

// 64 tokens in two documents, a width of 64 in 4 heads of 16, and a hidden width of 256.
constexpr BatchShape kCountedShape = {
    .tokens = 64, .sequence_length = 32, .logit_tokens = 64, .dtype = DType::bf16};

// Sizes in bytes.
constexpr int64_t kVector = 64 * 2;                // [width]
constexpr int64_t kMatrix = 64 * kVector;          // [tokens, width] and [width, width] alike
constexpr int64_t kHead = 16 * 2;                  // [head_size]
constexpr int64_t kAngles = 64 * 4 + 32 * 16 * 4;  // the positions, and RoPE's table
constexpr int64_t kLogSumExp = 64 * 4 * 4;         // [tokens, heads] fp32
constexpr int64_t kTerms = 128 * 4 * 8;            // two floats for each head, and each query of a whole tile
constexpr int64_t kOffsets = 2 * 4;                // where the documents start, or end
constexpr int64_t kGroupSums = 64 * 64 * 4;        // fp32 [groups, width]: each token has a group

struct Moved {
  int64_t launches = 0, read_bytes = 0, written_bytes = 0;

  bool operator==(const Moved&) const = default;
};

void PrintTo(const Moved& moved, std::ostream* out) {
  *out << moved.launches << " launches, " << moved.read_bytes << " bytes read, " << moved.written_bytes
       << " written";
}

using ByKernel = std::map<std::string, Moved>;

ByKernel by_kernel(const PassTraffic& pass) {
  ByKernel result;
  for (const KernelTraffic& row : pass) {
    Moved& moved = result[row.kernel == "cublasLtMatmul" ? "products" : row.kernel];
    moved.launches += row.launches;
    moved.read_bytes += row.read_bytes;
    moved.written_bytes += row.written_bytes;
  }
  return result;
}

StepTraffic step_of(std::string_view config) {
  Reporter quiet;
  return count_step(build_model(Json::parse(config, "config"), "config", ConfigOrigin::job, quiet),
                    kCountedShape);
}

StepTraffic qwen_step(std::string_view type) {
  return step_of(
      fmt::format(R"({{"model_type": "{}", "num_hidden_layers": 1, "hidden_size": 64, "head_dim": 16,
      "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 128}})",
                  type));
}

TEST(BlockTraffic, OfGpt2) {
  const StepTraffic step = step_of(
      R"({"model_type": "gpt2", "n_layer": 1, "n_embd": 64, "n_head": 4, "n_positions": 32, "vocab_size": 128})");
  // The four layers have 7 widths of inputs and 9 of outputs, 12 square matrices, and 2 residuals.
  const ByKernel forward = {{"norm", {2, 2 * kMatrix + 4 * kVector, 2 * kMatrix}},
                            {"products", {4, (7 + 12 + 2) * kMatrix + 9 * kVector, 9 * kMatrix}},
                            {"activation", {1, 4 * kMatrix, 4 * kMatrix}},
                            {"fused_attention", {1, 3 * kMatrix + kOffsets, kMatrix + kLogSumExp}}};
  EXPECT_EQ(by_kernel(step.block_forward), forward);

  const ByKernel backward = {{"norm_backward", {2, 6 * kMatrix + 2 * kVector, 2 * kMatrix + 4 * kGroupSums}},
                             {"products", {8, (9 + 12 + 9 + 7) * kMatrix, (7 + 2 * 12) * kMatrix}},
                             {"activation_backward", {1, 8 * kMatrix, 4 * kMatrix}},
                             {"sum_columns", {4 + 2, 9 * kMatrix + 4 * kGroupSums, 2 * (9 + 4) * kVector}},
                             {"query_terms", {1, 2 * kMatrix + kLogSumExp, kTerms}},
                             {"backward_queries", {1, 4 * kMatrix + kTerms + kOffsets, kMatrix}},
                             {"backward_keys", {1, 4 * kMatrix + kTerms / 2 + kOffsets, 2 * kMatrix}}};
  EXPECT_EQ(by_kernel(step.block_backward), backward);

  // The norms' gradient is one chunk, so only the matrices' takes a second launch.
  const int64_t parameters = round_up(12 * 64 * 64 + 768, 2048) + 2048;
  const ByKernel update = {{"sum_chunks", {2, 4 * parameters, (4 + 1) * 8}},
                           {"sum_total", {1, 4 * 8, 8}},
                           {"adamw", {2, 16 * parameters, 14 * parameters}}};
  EXPECT_EQ(by_kernel(step.block_update), update);
}

// The four layers have 7 widths of inputs and 12 of outputs, 15 square matrices, and 2 residuals. k and v are
// half as wide as q.
constexpr int64_t kQueriesAndKeys = 3 * kMatrix / 2;

ByKernel qwen_forward() {
  return {{"norm", {2, 2 * kMatrix + 2 * kVector, 2 * kMatrix}},
          {"products", {4, (7 + 15 + 2) * kMatrix, 12 * kMatrix}},
          {"activation", {1, 8 * kMatrix, 4 * kMatrix}},
          {"fused_attention", {1, 2 * kMatrix + kOffsets, kMatrix + kLogSumExp}}};
}

ByKernel qwen_backward() {
  return {{"norm_backward", {2, 6 * kMatrix + 2 * kVector, 2 * kMatrix + 2 * kGroupSums}},
          {"products", {8, (12 + 15 + 12 + 7) * kMatrix, (7 + 2 * 15) * kMatrix}},
          {"activation_backward", {1, 12 * kMatrix, 8 * kMatrix}},
          {"sum_columns", {2, 2 * kGroupSums, 2 * 2 * kVector}},
          {"query_terms", {1, 2 * kMatrix + kLogSumExp, kTerms}},
          {"backward_queries", {1, 3 * kMatrix + kTerms + kOffsets, kMatrix}},
          {"backward_keys", {1, 3 * kMatrix + kTerms / 2 + kOffsets, kMatrix}}};
}

ByKernel with(ByKernel pass, const ByKernel& extra) {
  for (const auto& [kernel, more] : extra) {
    const Moved old = pass[kernel];
    pass[kernel] = {old.launches + more.launches, old.read_bytes + more.read_bytes,
                    old.written_bytes + more.written_bytes};
  }
  return pass;
}

TEST(BlockTraffic, OfQwen2AddsRopeAndOneBias) {
  const StepTraffic step = qwen_step("qwen2");
  const Moved rope = {1, kQueriesAndKeys + kAngles, kQueriesAndKeys};
  EXPECT_EQ(by_kernel(step.block_forward),
            with(qwen_forward(), {{"rope", rope}, {"products", {0, 2 * kVector, 0}}}));
  EXPECT_EQ(by_kernel(step.block_backward),
            with(qwen_backward(), {{"rope", rope}, {"sum_columns", {1, 2 * kMatrix, 2 * 2 * kVector}}}));
}

TEST(BlockTraffic, OfQwen3AddsNormsThatAlsoRotate) {
  const StepTraffic step = qwen_step("qwen3");
  const int64_t tables = 2 * (kHead + kAngles);
  const int64_t group_sums = 64 * (4 + 2) * 2 * kHead;  // each head has a group
  EXPECT_EQ(by_kernel(step.block_forward),
            with(qwen_forward(), {{"norm", {2, kQueriesAndKeys + tables, kQueriesAndKeys}}}));
  EXPECT_EQ(by_kernel(step.block_backward),
            with(qwen_backward(),
                 {{"norm_backward", {2, 2 * kQueriesAndKeys + tables, kQueriesAndKeys + group_sums}},
                  {"sum_columns", {2, group_sums, 2 * 2 * kHead}}}));
}

}  // namespace
}  // namespace strata
