// Times the CUDA back end's attentions at training sizes, and checks that they agree there.
// Usage: cuda_attention [CASE...]

#include "benchmarks/cuda_bench.h"

namespace strata {
namespace {

struct Case {
  std::string name;
  ops::AttentionShape shape;
  int64_t tokens;
  int64_t shortest, longest;  // document lengths are drawn between these
};

std::vector<Case> all_cases() {
  const ops::AttentionShape qwen{12, 2, 128};
  return {{"equal", qwen, 16384, 2048, 2048},     {"nearly-equal", qwen, 16384, 2040, 2048},
          {"mixed", qwen, 16384, 1, 2048},        {"short", qwen, 16384, 1, 40},
          {"long", qwen, 16384, 16384, 16384},    {"window", {12, 2, 128, 500}, 16000, 1, 4096},
          {"gpt2", {12, 12, 64}, 16000, 1, 1024}, {"padded", {12, 4, 72}, 16000, 1, 2048},
          {"wide", {8, 2, 256}, 8192, 1, 2048},   {"widest", {8, 2, 512}, 8192, 1, 2048},
          {"one", qwen, 2048, 2048, 2048}};
}

// Two products in forward, over the pairs that the mask leaves.
double forward_flops(const Case& test, const std::vector<int32_t>& offsets) {
  int64_t pairs = 0;
  for (size_t document = 1; document < offsets.size(); ++document) {
    for (int64_t keys = 1; keys <= offsets[document] - offsets[document - 1]; ++keys) {
      pairs += test.shape.window > 0 ? std::min(keys, test.shape.window) : keys;
    }
  }
  return 4.0 * static_cast<double>(pairs * test.shape.heads * test.shape.head_size);
}

struct Result {
  double seconds;                           // forward and backward
  std::vector<std::vector<float>> outputs;  // y, dq, dk and dv
};

// Prints the times.
Result run(const Case& test, CudaAttention attention) {
  Bench bench({.attention = attention});
  ops::AttentionShape shape = test.shape;
  shape.scale = 1 / std::sqrt(static_cast<float>(shape.head_size));
  const int64_t width = shape.heads * shape.head_size;
  const int64_t kv_width = shape.kv_heads * shape.head_size;
  const auto q = [&](const Tensor& all) { return all.slice_columns(0, width); };
  const auto k = [&](const Tensor& all) { return all.slice_columns(width, kv_width); };
  const auto v = [&](const Tensor& all) { return all.slice_columns(width + kv_width, kv_width); };

  const std::vector<int32_t> offsets = draw_offsets(test.tokens, test.shortest, test.longest);
  const ops::Documents documents{bench.upload(DType::i32, 1, offsets), offsets.data(), test.longest};
  const Tensor qkv = bench.random(2, test.tokens, width + 2 * kv_width);
  const Tensor dy = bench.random(3, test.tokens, width);
  const Tensor y = bench.poisoned(DType::bf16, test.tokens, width);
  const Tensor dqkv = bench.poisoned(DType::bf16, test.tokens, qkv.columns);
  const Tensor log_sum_exp = bench.poisoned(DType::f32, test.tokens, shape.heads);

  const double forward =
      bench.seconds(ops::Attention{shape, documents, q(qkv), k(qkv), v(qkv), y, log_sum_exp});
  const double backward = bench.seconds(ops::AttentionBackward{shape, documents, q(qkv), k(qkv), v(qkv), y,
                                                               log_sum_exp, dy, q(dqkv), k(dqkv), v(dqkv)});
  const double teraflops = forward_flops(test, offsets) / 1e12;
  fmt::print("{:13} forward {:7.3f} ms {:4.0f} TFLOP/s  backward {:7.3f} ms {:4.0f} TFLOP/s  {}\n", test.name,
             forward * 1e3, teraflops / forward, backward * 1e3, 2.5 * teraflops / backward,
             bench.device().describe_attention(shape, DType::bf16));
  return {forward + backward,
          {bench.download(y), bench.download(q(dqkv)), bench.download(k(dqkv)), bench.download(v(dqkv))}};
}

bool all_agree(const Case& test) {
  constexpr double kTolerance = 0x1p-7;  // one unit in bf16's last place
  const Result fastest = run(test, CudaAttention::fastest), fused = run(test, CudaAttention::fused),
               portable = run(test, CudaAttention::portable), tiled = run(test, CudaAttention::tiled);
  bool agree = true;
  fmt::print("{:13} Strata's fused attention takes {:.2f} times the first's time. y, dq, dk and dv differ by",
             test.name, fused.seconds / fastest.seconds);
  for (size_t output = 0; output < tiled.outputs.size(); ++output) {
    double largest = 0;
    for (const Result* each : {&fastest, &fused, &portable}) {
      const double difference = relative_difference(each->outputs[output], tiled.outputs[output]);
      largest = std::max(largest, difference);
      agree = agree && difference <= kTolerance;
    }
    fmt::print(" {:.1e}", largest);
  }
  fmt::print("{}\n", agree ? "" : "  FAILED");
  std::fflush(stdout);
  return agree;
}

}  // namespace
}  // namespace strata

int main(int argc, char** argv) {
  return strata::run_chosen({argv + 1, argv + argc}, strata::all_cases(), strata::all_agree);
}
