// Times the CUDA back end's gated delta rule and short convolution at training sizes, in bf16, beside a copy
// of their operands' bytes. It checks that the delta rule's two implementations agree there. Usage:
// cuda_recurrences [CASE...]

#include "benchmarks/cuda_bench.h"

namespace strata {
namespace {

struct Case {
  std::string name;
  int64_t tokens;
  int64_t shortest, longest;       // document lengths are drawn between these
  int64_t value_heads = 0;         // of the delta rule; 0 for a convolution
  int64_t channels = 0, taps = 0;  // Qwen3.5's has four taps and SiLU, and LFM2's three and none
};

std::vector<Case> all_cases() {
  return {{"delta-long", 16384, 16384, 16384, 32},
          {"delta-mixed", 16384, 1, 2048, 32},
          {"delta-short", 16384, 1, 40, 32},
          {"delta-16-long", 16384, 16384, 16384, 16},
          {"delta-48-long", 16384, 16384, 16384, 48},
          {"delta-4k-long", 4096, 4096, 4096, 32},
          {"delta-4k-mixed", 4096, 1, 1024, 32},
          {"conv-long", 16384, 16384, 16384, 0, 8192, 4},
          {"conv-mixed", 16384, 1, 2048, 0, 10240, 4},
          {"conv-short", 16384, 1, 40, 0, 8192, 4},
          {"conv-4k", 4096, 1, 1024, 0, 6144, 4},
          {"conv-narrow", 16384, 1, 2048, 0, 2048, 3},
          {"conv-narrow-4k", 4096, 1, 1024, 0, 1024, 3}};
}

struct Times {
  double forward, backward;
};

// The columns are those of all operands that grow with the tokens.
void print_beside_copies(Bench& bench, const Case& test, const Times& times, int64_t forward_columns,
                         int64_t backward_columns) {
  const auto copy = [&](int64_t columns) {
    return bench.copy_seconds(test.tokens * columns * size_of(DType::bf16));
  };
  fmt::print("{:15} forward {:6.3f} ms {:5.2f} copies  backward {:6.3f} ms {:5.2f} copies", test.name,
             times.forward * 1e3, times.forward / copy(forward_columns), times.backward * 1e3,
             times.backward / copy(backward_columns));
}

void time_convolution(const Case& test, const std::vector<int32_t>& offsets) {
  Bench bench({.attention = CudaAttention::fused});
  const ops::Documents documents{bench.upload(DType::i32, 1, offsets), offsets.data(), test.longest};
  const Tensor x = bench.random(2, test.tokens, test.channels),
               weight = bench.random(3, test.channels, test.taps),
               y = bench.poisoned(DType::bf16, test.tokens, test.channels),
               dx = bench.poisoned(DType::bf16, test.tokens, test.channels),
               dweight = bench.poisoned(DType::f32, test.channels, test.taps);
  const bool silu = test.taps == 4;
  const Times times{bench.seconds(ops::Convolution{documents, x, weight, {}, silu, y}),
                    bench.seconds(ops::ConvolutionBackward{documents, x, weight, {}, silu, y, dx, dweight})};
  print_beside_copies(bench, test, times, 2 * test.channels, 3 * test.channels);
  fmt::print("\n");
}

// Both directions of a layer of width 2,560 with its MLP, as three times one product with 60M weights.
double layer_seconds(Bench& bench, int64_t tokens) {
  constexpr int64_t kWidth = 2560, kOutputs = 23552;
  return 3 * bench.seconds(ops::Linear{.x = bench.random(7, tokens, kWidth),
                                       .weight = bench.random(8, kOutputs, kWidth),
                                       .y = bench.poisoned(DType::bf16, tokens, kOutputs)});
}

// Prints the times, and returns y, dq, dk, dv, da and db.
std::vector<std::vector<float>> run_delta(const Case& test, const std::vector<int32_t>& offsets,
                                          bool chunked) {
  Bench bench({.attention = CudaAttention::fused, .fuses_products = chunked});
  const ops::DeltaShape shape{16, test.value_heads, 128, 128};
  const int64_t heads = shape.value_heads, keys = shape.key_heads * shape.key_size,
                values = heads * shape.value_size, inputs = 2 * keys + values + 2 * heads;
  const auto q = [&](const Tensor& all) { return all.slice_columns(0, keys); };
  const auto k = [&](const Tensor& all) { return all.slice_columns(keys, keys); };
  const auto v = [&](const Tensor& all) { return all.slice_columns(2 * keys, values); };
  const auto a = [&](const Tensor& all) { return all.slice_columns(0, heads); };
  const auto b = [&](const Tensor& all) { return all.slice_columns(heads, heads); };

  const ops::Documents documents{bench.upload(DType::i32, 1, offsets), offsets.data(), test.longest};
  const Tensor qkv = bench.random(2, test.tokens, 2 * keys + values, 0.5),
               ab = bench.random(3, test.tokens, 2 * heads), dy = bench.random(4, test.tokens, values),
               y = bench.poisoned(DType::bf16, test.tokens, values),
               dqkv = bench.poisoned(DType::bf16, test.tokens, qkv.columns),
               dab = bench.poisoned(DType::bf16, test.tokens, ab.columns),
               dheads = bench.poisoned(DType::f32, 1, ab.columns);
  // The heads remember from one token to a thousand.
  const ops::DeltaInputs in{
      q(qkv), k(qkv), v(qkv), a(ab), b(ab), bench.random(5, 1, heads, -1), bench.random(6, 1, heads, -2)};
  const int repeats = chunked ? 10 : 1;
  const Times times{bench.seconds(ops::GatedDelta{shape, documents, in, y}, repeats),
                    bench.seconds(ops::GatedDeltaBackward{shape, documents, in, dy, q(dqkv), k(dqkv), v(dqkv),
                                                          a(dab), b(dab), a(dheads), b(dheads)},
                                  repeats)};
  if (chunked) {
    print_beside_copies(bench, test, times, inputs + values, 2 * inputs + values);
    fmt::print("  {:4.1f}% of a layer's products\n",
               100 * (times.forward + times.backward) / layer_seconds(bench, test.tokens));
  } else {
    fmt::print("{:15} token by token: {:.1f} ms and {:.1f} ms.", test.name, times.forward * 1e3,
               times.backward * 1e3);
  }
  return {bench.download(y),       bench.download(q(dqkv)), bench.download(k(dqkv)),
          bench.download(v(dqkv)), bench.download(a(dab)),  bench.download(b(dab))};
}

bool passes(const Case& test) {
  constexpr double kTolerance = 0x1p-7;  // one unit in bf16's last place
  const std::vector<int32_t> offsets = draw_offsets(test.tokens, test.shortest, test.longest);
  if (test.value_heads == 0) {
    time_convolution(test, offsets);
    return true;
  }
  const auto chunked = run_delta(test, offsets, true), recurrent = run_delta(test, offsets, false);
  bool agree = true;
  fmt::print(" y, dq, dk, dv, da and db differ by");
  for (size_t output = 0; output < chunked.size(); ++output) {
    const double difference = relative_difference(chunked[output], recurrent[output]);
    agree = agree && difference <= kTolerance;
    fmt::print(" {:.1e}", difference);
  }
  fmt::print("{}\n", agree ? "" : "  FAILED");
  std::fflush(stdout);
  return agree;
}

}  // namespace
}  // namespace strata

int main(int argc, char** argv) {
  return strata::run_chosen({argv + 1, argv + argc}, strata::all_cases(), strata::passes);
}
