#pragma once

// What the benchmarks of CUDA kernels share.

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "core/cuda/plugin_loader.h"
#include "core/error.h"
#include "core/parallel_for.h"
#include "core/random.h"

namespace strata {

// Of documents whose lengths are drawn between `shortest` and `longest`.
inline std::vector<int32_t> draw_offsets(int64_t tokens, int64_t shortest, int64_t longest) {
  std::vector<int32_t> offsets{0};
  while (offsets.back() < tokens) {
    const auto extra = static_cast<int64_t>(random_bits(1, offsets.size()) % (longest - shortest + 1));
    offsets.push_back(static_cast<int32_t>(std::min(offsets.back() + shortest + extra, tokens)));
  }
  return offsets;
}

inline void for_rows(int64_t rows, const std::function<void(int64_t)>& body) {
  parallel_for(rows, static_cast<int>(std::thread::hardware_concurrency()), body);
}

// A device with a stream, and matrices on it.
class Bench {
 public:
  explicit Bench(const CudaOptions& options)
      : device_(open_cuda_device(options)),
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

  // Within 2 of the centre.
  Tensor random(uint64_t key, int64_t rows, int64_t columns, double centre = 0) {
    std::vector<uint16_t> values(rows * columns);
    for_rows(rows, [&](int64_t row) {
      for (int64_t i = row * columns; i < (row + 1) * columns; ++i)
        values[i] = float_to_bf16(static_cast<float>(centre + 4 * random_uniform(key, i) - 2));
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

  double seconds(const Op& op, int repeats = kRepeats) {
    if (const std::string fallback = device_->prepare(op); !fallback.empty()) throw Error("{}", fallback);
    give_scratch(device_->scratch_bytes(op));
    return seconds_of([&] { stream_->launch(op); }, repeats);
  }

  double pair_seconds(const Op& first, const Op& second, int repeats = kRepeats) {
    give_scratch(std::max(device_->scratch_bytes(first), device_->scratch_bytes(second)));
    return seconds_of([&] { stream_->launch_pair(first, second); }, repeats);
  }

  // Of a copy that reads and writes `bytes` in all.
  double copy_seconds(int64_t bytes) {
    const Tensor halves = poisoned(DType::f32, 2, bytes / 8);
    const int64_t half = halves.extent_bytes() / 2;
    return seconds_of([&] { stream_->copy(halves.data, halves.data + half, half); }, kRepeats);
  }

 private:
  void give_scratch(int64_t bytes) {
    const Tensor scratch = poisoned(DType::f32, 1, divide_up(bytes, 4));
    stream_->set_scratch({scratch.data, static_cast<size_t>(scratch.extent_bytes())});
  }

  // The mean of the repeats, after one more to warm up.
  double seconds_of(const std::function<void()>& queue, int repeats) {
    const auto start = device_->create_event(Timing::timed);
    const auto end = device_->create_event(Timing::timed);
    queue();
    stream_->record(*start);
    for (int repeat = 0; repeat < repeats; ++repeat) queue();
    stream_->record(*end);
    end->synchronize();
    return end->seconds_since(*start) / repeats;
  }

  static constexpr int kRepeats = 10;
  static constexpr int64_t kPoisonBytes = 4 << 20;

  std::unique_ptr<Device> device_;
  std::unique_ptr<Arena> poison_;
  std::vector<std::unique_ptr<Arena>> arenas_;
  std::unique_ptr<Stream> stream_;
};

inline double relative_difference(const std::vector<float>& values, const std::vector<float>& reference) {
  double difference = 0;
  double norm = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    difference += std::pow(double{values[i]} - reference[i], 2);
    norm += std::pow(double{reference[i]}, 2);
  }
  return std::sqrt(difference / norm);
}

// Runs the cases that are named, or all if none is, and gives the exit status.
template <typename Case>
int run_chosen(const std::vector<std::string>& chosen, const std::vector<Case>& cases,
               bool (*passes)(const Case&)) try {
  int ran = 0;
  bool passed = true;
  for (const Case& test : cases) {
    if (!chosen.empty() && std::ranges::find(chosen, test.name) == chosen.end()) continue;
    passed = passes(test) && passed;
    ++ran;
  }
  if (ran < std::ssize(chosen)) std::fputs("Some of those cases do not exist.\n", stderr);
  return passed && ran >= std::ssize(chosen) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

}  // namespace strata
