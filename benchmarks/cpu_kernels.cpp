// Times each CPU kernel at the shapes of GPT-2 124M, SmolLM2-135M and a small Qwen3.5 on 4 x 512 tokens, as a
// share of its limit: the processor's multiply-add peak, or the speed of memory. Products are also timed in
// oneDNN, and those with quantized weights beside the plain ones.
//
//   cpu_kernels [--threads N] [--bf16] [--rounds N] [--only TEXT]

#include <fmt/core.h>
#include <omp.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <ctime>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "benchmarks/harness.h"
#include "benchmarks/limit_loops.h"
#include "benchmarks/onednn_products.h"
#include "core/cpu/cpu_device.h"
#include "core/error.h"
#include "core/random.h"

namespace strata {
namespace {

constexpr int64_t kLength = 512;
constexpr int64_t kDocuments = 4;
constexpr int64_t kTokens = kDocuments * kLength;
constexpr int64_t kHeadTokens = 1024;

struct Options {
  int threads = usable_cores();
  DType dtype = DType::f32;
  int rounds = 5;
  std::string only;
};

struct Model {
  std::string name;
  int64_t width, heads, kv_heads, hidden, vocabulary;
  bool gated;  // and so also RMS norms, rotary positions and no biases
};

class Bench {
 public:
  explicit Bench(const Options& options)
      : options_(options),
        device_(open_cpu_device({.threads = options.threads})),
        arena_(device_->allocate(Tier::device, int64_t{1} << 30)),
        stream_(device_->create_stream(StreamKind::compute)) {
    omp_set_num_threads(options.threads);
    double flops = 0;
    for (int round = 0; round < 4 * options.rounds; ++round) {
      const double seconds = seconds_of([&] { flops = run_multiply_adds(options.dtype, options.threads); });
      peak_flops_ = std::max(peak_flops_, flops / seconds);
    }
    const Tensor x = matrix(1, int64_t{1} << 26, DType::f32), y = matrix(1, x.columns, DType::f32);
    const double seconds =
        best_of([&] { add_arrays(x.as<float>(), y.as<float>(), x.columns, options.threads); });
    peak_bytes_ = 3 * static_cast<double>(x.extent_bytes()) / seconds;
    used_bytes_ = 0;
    fmt::print("{}: {:.0f} GFLOP/s, {:.1f} GB/s. Best of {} rounds in {}.\n", device_->info().description,
               peak_flops_ / 1e9, peak_bytes_ / 1e9, options.rounds, name_of(options.dtype));
  }

  // Whether to time the group of kernels. The tensors of the group before are given up.
  bool start(const std::string& group) {
    group_ = group;
    used_bytes_ = 0;
    return group.find(options_.only) != std::string::npos;
  }

  Tensor matrix(int64_t rows, int64_t columns) { return matrix(rows, columns, options_.dtype); }

  // Filled with numbers from -1 to 1.
  Tensor matrix(int64_t rows, int64_t columns, DType dtype) {
    const Tensor tensor = Tensor::matrix(take(rows * columns * size_of(dtype)).data(), dtype, rows, columns);
    std::vector<float> values(std::min<int64_t>(tensor.elements(), 65521));
    for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(2 * random_uniform(0, i) - 1);
    for (int64_t i = 0; i < tensor.elements(); i += std::ssize(values)) {
      encode_floats(values.data(), dtype, std::min(std::ssize(values), tensor.elements() - i),
                    tensor.data + i * size_of(dtype));
    }
    return tensor;
  }

  // 0, step, 2 * step and so on, modulo `limit`.
  Tensor indices(int64_t count, int64_t step, int64_t limit) {
    const Tensor tensor = Tensor::vector(take(count * size_of(DType::i32)).data(), DType::i32, count);
    for (int64_t i = 0; i < count; ++i) tensor.as<int32_t>()[i] = static_cast<int32_t>(i * step % limit);
    return tensor;
  }

  void time_arithmetic(const Op& op, int64_t flops, const std::function<void()>& onednn = {}) {
    const double seconds = time(op);
    const auto work = static_cast<double>(flops);
    fmt::print("{:7.0f} GFLOP/s {:4.0f}%", work / seconds / 1e9, 100 * work / seconds / peak_flops_);
    if (onednn) {
      fmt::print("   oneDNN {:3.0f}%", 100 * work / best_of(onednn) / peak_flops_);
      std::this_thread::sleep_for(std::chrono::milliseconds(20));  // until OpenMP's threads stop spinning
    }
    fmt::print("\n");
  }

  // A tensor that is both read and written is listed twice.
  void time_traffic(const Op& op, std::initializer_list<Tensor> moved) {
    double bytes = 0;
    for (const Tensor& tensor : moved)
      bytes += static_cast<double>(tensor.elements() * size_of(tensor.dtype));
    const double seconds = time(op);
    fmt::print("{:7.1f} GB/s    {:4.0f}%\n", bytes / seconds / 1e9, 100 * bytes / seconds / peak_bytes_);
  }

  // So many records. Their codes are random, and their scales near 1.
  QuantizedWeight quantized(const RecordLayout& layout, int64_t count) {
    const std::span<std::byte> all = take(count * layout.bytes());
    const auto fill = [&](int64_t first, int64_t end, auto value) {
      for (; first < end; first += sizeof value) std::memcpy(&all[first], &value, sizeof value);
    };
    fill(0, sizeof(RecordHeader), RecordHeader{0, layout.columns, 0, DType::bf16});
    fill(layout.map_offset(), layout.codes_offset(), 0.9F);
    for (int64_t at = layout.scales_offset(); layout.scale_bytes() == 1 && at < layout.codes_offset(); ++at)
      all[at] = static_cast<std::byte>(120 + random_bits(0, at) % 8);
    for (int64_t at = layout.codes_offset(); at < layout.bytes(); at += 8)
      fill(at, at + 8, random_bits(0, at) & 0xfefefefefefefefe);  // which leaves out FP8's NaN
    for (int64_t i = 1; i < count; ++i) std::memcpy(&all[i * layout.bytes()], all.data(), layout.bytes());
    return {all.data(), {&layout, 1}};
  }

  // The product's speed with each weight, as a share of its plain speed. They take turns. One thread is timed
  // by its own clock, which a busy machine disturbs less.
  template <typename Product>
  void time_quantized(Product product, std::span<const QuantizedWeight> weights) {
    const auto scratch = device_->allocate(Tier::device, device_->scratch_bytes(product));
    stream_->set_scratch(scratch->bytes());
    std::vector<double> best(weights.size() + 1, 1e9);
    for (size_t turn = 0; turn < best.size() * options_.rounds; ++turn) {
      const size_t i = turn % best.size();
      product.quantized = i > 0 ? weights[i - 1] : QuantizedWeight{};
      const std::clock_t start = std::clock();
      double seconds = seconds_of([&] {
        stream_->launch(product);
        stream_->synchronize();
      });
      if (options_.threads == 1) seconds = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
      best[i] = std::min(best[i], seconds);
    }
    bool is_backward = std::is_same_v<Product, ops::LinearBackwardInput>;
    if constexpr (requires { product.backward; }) is_backward = product.backward;
    fmt::print("{:<30}{:<14}{:8.2f} ms", group_, is_backward ? "backward" : "forward", best[0] * 1e3);
    for (size_t i = 0; i < weights.size(); ++i)
      fmt::print("   {} {:3.0f}%", name_of(weights[i].parts[0].format), 100 * best[0] / best[i + 1]);
    fmt::print("\n");
  }

 private:
  std::span<std::byte> take(int64_t bytes) {
    const int64_t start = used_bytes_;
    used_bytes_ += round_up(bytes, 256);
    if (used_bytes_ > std::ssize(arena_->bytes()))
      throw Error("{} does not fit the benchmark's arena.", group_);
    return arena_->bytes().subspan(start, bytes);
  }

  double best_of(const std::function<void()>& work) const {
    double best = seconds_of(work);
    for (int round = 0; round < options_.rounds; ++round) best = std::min(best, seconds_of(work));
    return best;
  }

  double time(const Op& op) {
    const auto scratch = device_->allocate(Tier::device, device_->scratch_bytes(op));
    stream_->set_scratch(scratch->bytes());
    const double seconds = best_of([&] {
      stream_->launch(op);
      stream_->synchronize();
    });
    fmt::print("{:<20}{:<24}{:8.2f} ms", group_, name_of(op), seconds * 1e3);
    return seconds;
  }

  Options options_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Arena> arena_;
  std::unique_ptr<Stream> stream_;
  int64_t used_bytes_ = 0;
  std::string group_;
  double peak_flops_ = 0;
  double peak_bytes_ = 0;
};

void time_linear(Bench& bench, const std::string& group, int64_t tokens, int64_t in, int64_t out) {
  if (!bench.start(group)) return;
  const Tensor x = bench.matrix(tokens, in), dx = bench.matrix(tokens, in), y = bench.matrix(tokens, out);
  const Tensor weight = bench.matrix(out, in), dweight = bench.matrix(out, in, DType::f32);
  const int64_t flops = 2 * tokens * in * out;
  bench.time_arithmetic(ops::Linear{.x = x, .weight = weight, .y = y}, flops,
                        onednn_product({.a = x, .b = weight, .b_transposed = true, .c = y}));
  bench.time_arithmetic(ops::LinearBackwardInput{y, weight, dx}, flops,
                        onednn_product({.a = y, .b = weight, .c = dx}));
  bench.time_arithmetic(
      ops::LinearBackwardWeights{y, x, dweight, {}, true}, flops,
      onednn_product({.a = y, .a_transposed = true, .b = x, .addend = dweight, .c = dweight}));
}

// Without experts the product is dense. With them, each has `rows` rows.
void time_quantized(Bench& bench, const std::string& name, int64_t rows, int64_t in, int64_t out,
                    int64_t experts = 0) {
  if (!bench.start(fmt::format("quantized {} x{}", name, rows))) return;
  const int64_t matrices = std::max<int64_t>(experts, 1), all_rows = matrices * rows;
  const auto layout = [&](Quantization format) {
    return RecordLayout{format, out, in, block_of(format),
                        format == Quantization::nf4 ? divide_up(out * in, kNestedWeights) : 0};
  };
  const std::array layouts = {layout(Quantization::nf4), layout(Quantization::mxfp4),
                              layout(Quantization::fp8)};
  std::vector<QuantizedWeight> weights(layouts.size());
  for (size_t i = 0; i < layouts.size(); ++i) weights[i] = bench.quantized(layouts[i], matrices);
  const Tensor x = bench.matrix(all_rows, in), dx = bench.matrix(all_rows, in),
               y = bench.matrix(all_rows, out);
  const Tensor weight = bench.matrix(matrices * out, in);
  if (experts == 0) {
    bench.time_quantized(ops::Linear{.x = x, .weight = weight, .y = y}, weights);
    if (rows > 1) bench.time_quantized(ops::LinearBackwardInput{y, weight, dx}, weights);
    return;
  }
  const ops::ExpertRows routes = {bench.indices(experts + 1, rows, all_rows + 1),
                                  bench.indices(all_rows, 1, all_rows),
                                  1,
                                  {0, all_rows},
                                  all_rows};
  bench.time_quantized(ops::GroupedLinear{.rows = routes, .x = x, .weight = weight, .y = y}, weights);
  if (rows > 1)
    bench.time_quantized(
        ops::GroupedLinear{.rows = routes, .x = y, .weight = weight, .backward = true, .y = dx}, weights);
}

// Masked scores do not count as work.
void time_attention(Bench& bench, const Model& model) {
  if (!bench.start(model.name + " attention")) return;
  const int64_t head_size = model.width / model.heads, kv_width = model.kv_heads * head_size;
  const ops::AttentionShape shape = {model.heads, model.kv_heads, head_size, 0, 0.125F};
  const Tensor offsets = bench.indices(kDocuments + 1, kLength, kTokens + 1);
  const ops::Documents documents = {offsets, offsets.as<int32_t>(), kLength};
  const Tensor qkv = bench.matrix(kTokens, model.width + 2 * kv_width),
               dqkv = bench.matrix(kTokens, qkv.columns);
  const auto q = [&](const Tensor& all) { return all.slice_columns(0, model.width); };
  const auto k = [&](const Tensor& all) { return all.slice_columns(model.width, kv_width); };
  const auto v = [&](const Tensor& all) { return all.slice_columns(model.width + kv_width, kv_width); };
  const Tensor y = bench.matrix(kTokens, model.width), dy = bench.matrix(kTokens, model.width);
  const Tensor log_sum_exp = bench.matrix(kTokens, model.heads, DType::f32);
  const int64_t product_flops = kTokens * (kLength + 1) * model.width;

  bench.time_arithmetic(ops::Attention{shape, documents, q(qkv), k(qkv), v(qkv), y, log_sum_exp},
                        2 * product_flops);
  bench.time_arithmetic(ops::AttentionBackward{shape, documents, q(qkv), k(qkv), v(qkv), y, log_sum_exp, dy,
                                               q(dqkv), k(dqkv), v(dqkv)},
                        5 * product_flops);
  if (model.gated) {
    const Tensor table = bench.matrix(kLength, head_size, DType::f32);
    bench.time_traffic(ops::Rope{y, bench.indices(kTokens, 1, kLength), table}, {y, y});
  }
}

void time_rows(Bench& bench, const Model& model) {
  if (!bench.start(model.name + " rows")) return;
  const auto norm = model.gated ? ops::NormKind::rms : ops::NormKind::layer;
  const Tensor x = bench.matrix(kTokens, model.width), y = bench.matrix(kTokens, model.width);
  const Tensor dx = bench.matrix(kTokens, model.width), dresidual = bench.matrix(kTokens, model.width);
  const Tensor weight = bench.matrix(1, model.width), dweight = bench.matrix(1, model.width, DType::f32);
  bench.time_traffic(ops::Norm{norm, 1e-5F, x, weight, {}, y}, {x, y});
  bench.time_traffic(ops::NormBackward{norm, 1e-5F, x, weight, y, dresidual, dx, dweight},
                     {x, y, dresidual, dx});

  const auto activation = model.gated ? ops::ActivationKind::silu : ops::ActivationKind::gelu_tanh;
  const Tensor up = bench.matrix(kTokens, (model.gated ? 2 : 1) * model.hidden),
               dup = bench.matrix(kTokens, up.columns);
  const Tensor hidden = bench.matrix(kTokens, model.hidden);
  bench.time_traffic(ops::Activation{activation, up, hidden}, {up, hidden});
  bench.time_traffic(ops::ActivationBackward{activation, up, hidden, dup}, {up, hidden, dup});

  const Tensor logits = bench.matrix(kHeadTokens, model.vocabulary),
               losses = bench.matrix(1, kHeadTokens, DType::f32);
  const Tensor targets = bench.indices(kHeadTokens, 7919, model.vocabulary);
  bench.time_traffic(ops::CrossEntropy{logits, targets, model.vocabulary, losses, true}, {logits, logits});
}

// A delta layer of Qwen3.5. Its work is counted as the rule states it, and twice that backward.
void time_recurrence(Bench& bench) {
  if (!bench.start("qwen3.5 delta")) return;
  constexpr int64_t kHeads = 8, kHeadSize = 128, kWidth = kHeads * kHeadSize, kTaps = 4;
  const Tensor offsets = bench.indices(kDocuments + 1, kLength, kTokens + 1);
  const ops::Documents documents = {offsets, offsets.as<int32_t>(), kLength};
  const auto wide = [&] { return bench.matrix(kTokens, 3 * kWidth); };
  const Tensor x = wide(), qkv = wide(), dx = wide(), dqkv = wide();
  const Tensor weight = bench.matrix(x.columns, kTaps), dweight = bench.matrix(x.columns, kTaps, DType::f32);
  bench.time_traffic(ops::Convolution{documents, x, weight, {}, true, qkv}, {x, qkv});
  bench.time_traffic(ops::ConvolutionBackward{documents, x, weight, {}, true, dqkv, dx, dweight},
                     {x, dqkv, dx});

  const auto third = [&](const Tensor& all, int64_t index) {
    return all.slice_columns(index * kWidth, kWidth);
  };
  const auto gate = [&] { return bench.matrix(kTokens, kHeads); };
  const ops::DeltaShape shape = {kHeads, kHeads, kHeadSize, kHeadSize};
  const ops::DeltaInputs in = {third(qkv, 0), third(qkv, 1),           third(qkv, 2),          gate(),
                               gate(),        bench.matrix(1, kHeads), bench.matrix(1, kHeads)};
  const Tensor y = bench.matrix(kTokens, kWidth), dy = bench.matrix(kTokens, kWidth);
  const int64_t flops = kTokens * static_cast<int64_t>(shape.flops_per_token());
  bench.time_arithmetic(ops::GatedDelta{shape, documents, in, y}, flops);
  bench.time_arithmetic(
      ops::GatedDeltaBackward{shape, documents, in, dy, third(dqkv, 0), third(dqkv, 1), third(dqkv, 2),
                              gate(), gate(), bench.matrix(1, kHeads, DType::f32),
                              bench.matrix(1, kHeads, DType::f32)},
      2 * flops);
}

void time_optimizer(Bench& bench) {
  if (!bench.start("optimizer")) return;
  constexpr int64_t kElements = int64_t{1} << 25;
  const auto state = [&] { return bench.matrix(1, kElements, DType::f32); };
  const Tensor gradient = state(), master = state(), m = state(), v = state();
  const Tensor total = bench.matrix(1, 2, DType::f32);
  bench.time_traffic(ops::Zero{v}, {v});
  bench.time_traffic(ops::Sum{gradient, true, Tensor::vector(total.data, DType::f64, 1)}, {gradient});
  const ops::AdamWCoefficients coefficients = {1, 0.1F, 0.95F, 0.05F, 0.999F, 1e-3F, 1, 1e-8F};
  bench.time_traffic(ops::AdamW{coefficients, kElements, 0, 0, gradient, master, m, v},
                     {gradient, master, master, m, m, v, v});
}

void time_everything(const Options& options) {
  Bench bench(options);
  for (const Model& model :
       {Model{"gpt2", 768, 12, 12, 3072, 50304, false}, Model{"smollm2", 576, 9, 3, 1536, 49152, true}}) {
    const int64_t kv_width = model.width / model.heads * model.kv_heads;
    time_linear(bench, model.name + " qkv", kTokens, model.width, model.width + 2 * kv_width);
    time_linear(bench, model.name + " output", kTokens, model.width, model.width);
    time_linear(bench, model.name + " up", kTokens, model.width, (model.gated ? 2 : 1) * model.hidden);
    time_linear(bench, model.name + " down", kTokens, model.hidden, model.width);
    time_linear(bench, model.name + " head", kHeadTokens, model.width, model.vocabulary);
    time_attention(bench, model);
    time_rows(bench, model);
  }
  time_quantized(bench, "dense", 1, 4096, 14336);
  for (const int64_t tokens : {512, 2048}) time_quantized(bench, "dense", tokens, 2048, 2048);
  time_quantized(bench, "experts up", 1, 2048, 1536, 16);
  time_quantized(bench, "experts up", 256, 2048, 1536, 8);
  time_quantized(bench, "experts down", 256, 768, 2048, 16);
  time_recurrence(bench);
  time_optimizer(bench);
}

Options parse_options(const std::vector<std::string>& words) {
  Options options;
  for (size_t i = 0; i < words.size(); ++i) {
    const bool has_value = i + 1 < words.size();
    const int number = has_value ? static_cast<int>(std::strtol(words[i + 1].c_str(), nullptr, 10)) : 0;
    if (words[i] == "--bf16") {
      options.dtype = DType::bf16;
    } else if (words[i] == "--only" && has_value) {
      options.only = words[++i];
    } else if ((words[i] == "--threads" || words[i] == "--rounds") && number > 0) {
      (words[i++] == "--threads" ? options.threads : options.rounds) = number;
    } else {
      throw InputError("Usage: cpu_kernels [--threads N] [--bf16] [--rounds N] [--only TEXT]");
    }
  }
  return options;
}

}  // namespace
}  // namespace strata

int main(int argc, char** argv) {
  return strata::exit_status_of([&] {
    strata::time_everything(strata::parse_options({argv + 1, argv + argc}));
  });
}
