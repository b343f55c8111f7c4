// Times AdamW on the host as offloading runs it, a piece at a time, and the speed of memory in turn with it.
// Prints a JSON line for each: the bytes read and written for an element, and the seconds of each pass.
// benchmarks/update_pass.py runs it beside DeepSpeed.
//
//   update_pass THREADS ELEMENTS PIECE_ELEMENTS PASSES

#include <fmt/format.h>

#include <chrono>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "benchmarks/harness.h"
#include "benchmarks/limit_loops.h"
#include "core/cpu/cpu_device.h"
#include "core/cpu/kernels.h"
#include "core/error.h"
#include "core/optimizer_state.h"
#include "core/random.h"

namespace strata {
namespace {

constexpr DType kF32 = DType::f32, kBf16 = DType::bf16;

struct Pass {
  std::string name;
  int64_t element_bytes;
  std::function<void()> run;
  std::vector<double> seconds;
};

class Bench {
 public:
  Bench(int threads, int64_t elements, int64_t piece_elements)
      : threads_(threads),
        elements_(elements),
        piece_elements_(piece_elements),
        kernels_(threads, cpu::Bf16Products::widened) {}

  Pass memory() {
    const Tensor x = slab(kF32), y = slab(kF32);
    return {"memory", 12, [=, this] { add_arrays(x.as<float>(), y.as<float>(), elements_, threads_); }};
  }

  // `working`: whether a bf16 copy of the weights is written too.
  Pass update(const std::string& name, DType gradient, DType state, bool working) {
    const OptimizerState kept = adamw_state(state);
    const ops::AdamW op{.coefficients = {0.5F, 0.1F, 0.95F, 0.05F, 0.999F, 1e-3F, 1, 1e-8F},
                        .decayed_elements = elements_,
                        .gradient = slab(gradient),
                        .master = slab(kept.master_dtype(kBf16)),
                        .m = slab(state),
                        .v = slab(kept.tensors[1].dtype),
                        .working = working ? slab(kBf16) : Tensor{}};
    return {name, size_of(gradient) + static_cast<int64_t>(2 * kept.saved_bytes(kBf16)) + (working ? 2 : 0),
            [=, this] { run_in_pieces(op); }};
  }

 private:
  // Filled with numbers from 0 to 1, or with scales with 0.
  Tensor slab(DType dtype) {
    const auto& arena = arenas_.emplace_back(device_->allocate(Tier::host, bytes_for(dtype, elements_)));
    const Tensor tensor = Tensor::vector(arena->bytes().data(), dtype, elements_);
    if (has_scales(dtype)) {
      std::fill_n(tensor.data, tensor.extent_bytes(), std::byte{0});
      return tensor;
    }
    std::vector<float> values(65521);
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = static_cast<float>(random_uniform(arenas_.size(), i));
    for (int64_t i = 0; i < elements_; i += std::ssize(values)) {
      encode_floats(values.data(), dtype, std::min(std::ssize(values), elements_ - i),
                    tensor.data + i * size_of(dtype));
    }
    return tensor;
  }

  void run_in_pieces(const ops::AdamW& whole) {
    ++step_;
    for (int64_t first = 0; first < elements_; first += piece_elements_) {
      const int64_t count = std::min(piece_elements_, elements_ - first);
      ops::AdamW op = whole;
      op.rounding_key = step_;
      op.first_element = first;
      op.gradient = op.gradient.slice_columns(first, count);
      for (Tensor* tensor : {&op.master, &op.m, &op.v, &op.working}) {
        if (!tensor->empty()) *tensor = tensor->slice_columns(first, count);
      }
      kernels_.run(op, {});
    }
  }

  int threads_;
  int64_t elements_;
  int64_t piece_elements_;
  uint64_t step_ = 0;
  cpu::Kernels kernels_;
  std::unique_ptr<Device> device_ = open_cpu_device({});
  std::vector<std::unique_ptr<Arena>> arenas_;
};

void time_passes(const std::vector<std::string>& words) {
  std::vector<int64_t> numbers(words.size());
  std::ranges::transform(words, numbers.begin(),
                         [](const auto& word) { return std::strtoll(word.c_str(), nullptr, 10); });
  if (numbers.size() != 4 || std::ranges::min(numbers) < 1 || numbers[1] % kDynamic8Elements != 0 ||
      numbers[2] % kDynamic8Elements != 0) {
    throw InputError(
        "Usage: update_pass THREADS ELEMENTS PIECE_ELEMENTS PASSES, with elements in multiples of 256");
  }
  Bench bench(static_cast<int>(numbers[0]), numbers[1], numbers[2]);
  std::vector<Pass> passes = {bench.memory(), bench.update("fp32 state", kF32, kF32, true),
                              bench.update("fp32 state, bf16 gradients", kBf16, kF32, true),
                              bench.update("bf16 state and gradients", kBf16, kBf16, false),
                              bench.update("int8 state", kF32, DType::dynamic8, true)};
  for (int64_t round = 0; round <= numbers[3]; ++round) {
    for (Pass& pass : passes) {
      const double seconds = seconds_of(pass.run);
      if (round > 0) pass.seconds.push_back(seconds);
      std::this_thread::sleep_for(std::chrono::milliseconds(20));  // until OpenMP's threads stop spinning
    }
  }
  for (const Pass& pass : passes) {
    fmt::print("{{\"name\": \"{}\", \"element_bytes\": {}, \"seconds\": [{}]}}\n", pass.name,
               pass.element_bytes, fmt::join(pass.seconds, ", "));
  }
}

}  // namespace
}  // namespace strata

int main(int argc, char** argv) {
  return strata::exit_status_of([&] { strata::time_passes({argv + 1, argv + argc}); });
}
