// Times the CUDA back end's attentions at training sizes, and checks that they agree there.
// Usage: cuda_attention [CASE...]

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <string>
#include <thread>
#include <vector>

#include "core/cuda/plugin_loader.h"
#include "core/error.h"
#include "core/parallel_for.h"
#include "core/random.h"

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

std::vector<int32_t> draw_offsets(const Case& test) {
  std::vector<int32_t> offsets{0};
  while (offsets.back() < test.tokens) {
    const auto extra =
        static_cast<int64_t>(random_bits(1, offsets.size()) % (test.longest - test.shortest + 1));
    offsets.push_back(static_cast<int32_t>(std::min(offsets.back() + test.shortest + extra, test.tokens)));
  }
  return offsets;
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

void for_rows(int64_t rows, const std::function<void(int64_t)>& body) {
  parallel_for(rows, static_cast<int>(std::thread::hardware_concurrency()), body);
}

// A device with a stream, and matrices on it.
class Bench {
 public:
  explicit Bench(CudaAttention attention)
      : device_(open_cuda_device({.attention = attention})),
        poison_(device_->allocate(Tier::host, kPoisonBytes)),
        stream_(device_->create_stream(StreamKind::compute)) {
    std::ranges::fill(poison_->bytes(), std::byte{0xff});  // NaN in every dtype
  }

  Device& device() { return *device_; }

  template <typename T>
  Tensor upload(DType dtype, int64_t rows, const std::vector<T>& values) {
    const auto bytes = static_cast<int64_t>(values.size() * sizeof(T));
    const auto host = device_->allocate(Tier::host, bytes);
    std::memcpy(host->bytes().data(), values.data(), bytes);
    arenas_.push_back(device_->allocate(Tier::device, bytes));
    stream_->copy(host->bytes().data(), arenas_.back()->bytes().data(), bytes);
    stream_->synchronize();
    return Tensor::matrix(arenas_.back()->bytes().data(), dtype, rows, std::ssize(values) / rows);
  }

  Tensor random(uint64_t key, int64_t rows, int64_t columns) {
    std::vector<uint16_t> values(rows * columns);
    for_rows(rows, [&](int64_t row) {
      for (int64_t i = row * columns; i < (row + 1) * columns; ++i)
        values[i] = float_to_bf16(static_cast<float>(4 * random_uniform(key, i) - 2));
    });
    return upload(DType::bf16, rows, values);
  }

  Tensor poisoned(DType dtype, int64_t rows, int64_t columns) {
    const int64_t bytes = rows * columns * size_of(dtype);
    std::byte* data = arenas_.emplace_back(device_->allocate(Tier::device, bytes))->bytes().data();
    for (int64_t done = 0; done < bytes; done += kPoisonBytes)
      stream_->copy(poison_->bytes().data(), data + done, std::min(kPoisonBytes, bytes - done));
    return Tensor::matrix(data, dtype, rows, columns);
  }

  std::vector<float> download(const ConstTensor& tensor) {
    const auto host = device_->allocate(Tier::host, tensor.extent_bytes());
    stream_->copy(tensor.data, host->bytes().data(), tensor.extent_bytes());
    stream_->synchronize();
    std::vector<float> values(tensor.elements());
    for_rows(tensor.rows, [&](int64_t row) {
      decode_floats(host->bytes().data() + row * tensor.stride * size_of(tensor.dtype), tensor.dtype,
                    tensor.columns, &values[row * tensor.columns]);
    });
    return values;
  }

  // The mean of ten launches, after one to warm up.
  double seconds(const Op& op) {
    constexpr int kRepeats = 10;
    if (const std::string fallback = device_->prepare(op); !fallback.empty()) throw Error("{}", fallback);
    const Tensor scratch = poisoned(DType::f32, 1, divide_up(device_->scratch_bytes(op), 4));
    stream_->set_scratch({scratch.data, static_cast<size_t>(scratch.extent_bytes())});
    const auto start = device_->create_event(Timing::timed);
    const auto end = device_->create_event(Timing::timed);
    stream_->launch(op);
    stream_->record(*start);
    for (int repeat = 0; repeat < kRepeats; ++repeat) stream_->launch(op);
    stream_->record(*end);
    end->synchronize();
    return end->seconds_since(*start) / kRepeats;
  }

 private:
  static constexpr int64_t kPoisonBytes = 4 << 20;

  std::unique_ptr<Device> device_;
  std::unique_ptr<Arena> poison_;
  std::vector<std::unique_ptr<Arena>> arenas_;
  std::unique_ptr<Stream> stream_;
};

struct Result {
  double seconds;                           // forward and backward
  std::vector<std::vector<float>> outputs;  // y, dq, dk and dv
};

// Prints the times.
Result run(const Case& test, CudaAttention attention) {
  Bench bench(attention);
  ops::AttentionShape shape = test.shape;
  shape.scale = 1 / std::sqrt(static_cast<float>(shape.head_size));
  const int64_t width = shape.heads * shape.head_size;
  const int64_t kv_width = shape.kv_heads * shape.head_size;
  const auto q = [&](const Tensor& all) { return all.slice_columns(0, width); };
  const auto k = [&](const Tensor& all) { return all.slice_columns(width, kv_width); };
  const auto v = [&](const Tensor& all) { return all.slice_columns(width + kv_width, kv_width); };

  const std::vector<int32_t> offsets = draw_offsets(test);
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

double relative_difference(const std::vector<float>& values, const std::vector<float>& reference) {
  double difference = 0;
  double norm = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    difference += std::pow(double{values[i]} - reference[i], 2);
    norm += std::pow(double{reference[i]}, 2);
  }
  return std::sqrt(difference / norm);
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

int main(int argc, char** argv) try {
  const std::vector<std::string> chosen(argv + 1, argv + argc);
  int ran = 0;
  bool agree = true;
  for (const strata::Case& test : strata::all_cases()) {
    if (!chosen.empty() && std::find(chosen.begin(), chosen.end(), test.name) == chosen.end()) continue;
    agree = strata::all_agree(test) && agree;
    ++ran;
  }
  if (ran < std::ssize(chosen)) std::fputs("Some of those cases do not exist.\n", stderr);
  return agree && ran >= std::ssize(chosen) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
