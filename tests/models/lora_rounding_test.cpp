// In bf16, an adapter's term of far less than half an ulp must still move the layer's result by that much on
// average. Built three times: for the CPU, the emulator and a real GPU.

#include <algorithm>
#include <cmath>

#include "core/cuda/plugin_loader.h"
#include "core/random.h"
#include "models/layers/linear.h"
#include "tests/support.h"

#if defined(STRATA_TEST_ON_EMULATOR)
#include "tests/emulator/emulator.h"
#elif !defined(STRATA_TEST_ON_GPU)
#include "core/cpu/cpu_device.h"
#endif

namespace strata::models {
namespace {

constexpr int64_t kTokens = 128, kRank = 16;
constexpr int64_t kWidth = 1536;  // of x and of y: deep enough for the CPU to sum in stages
constexpr int64_t kHalf = kWidth / 2;
constexpr float kFactor = 0x1p-12F;  // every element of A and B

// Inputs have a mean of 1, so this is the term's, for each wide column that it sums over. That makes it at
// most 0.0015, where results are about 6 and have an ulp of 0.03.
constexpr double kTermPerColumn = kRank * kFactor * kFactor;

enum class Call : uint8_t { forward, forward_with_residual, forward_into, backward_input, backward_into };

// Makes a layer take the path that it takes on Hopper, but launches the ops one by one.
struct StreamThatAsksForPairs final : Stream {
  explicit StreamThatAsksForPairs(Stream& stream) : real(stream) {}

  bool fuses_adapted_pairs() const override { return true; }
  void launch(const Op& op) override { real.launch(op); }
  void set_scratch(std::span<std::byte> /*scratch*/) override {}
  void copy(const std::byte* /*from*/, std::byte* /*to*/, int64_t /*bytes*/) override {}
  void record(Event& /*event*/) override {}
  void wait(const Event& /*event*/) override {}
  void synchronize() override {}

  Stream& real;
};

// A layer of two modules, of which the second has an adapter, and the first if the parameter is true.
class LoraRounding : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
#if defined(STRATA_TEST_ON_EMULATOR)
    emulator::reset();
    device_ = open_cuda_device({.emulated = true});
#elif defined(STRATA_TEST_ON_GPU)
    if (!has_nvidia_driver()) GTEST_SKIP() << "This machine has no NVIDIA driver.";
    device_ = open_cuda_device({});
#else
    device_ = open_cpu_device({.threads = 2});
#endif
    stream_ = device_->create_stream(StreamKind::compute);
    const Tensor square = Tensor::matrix(nullptr, DType::bf16, kWidth, kWidth);
    stream_->set_scratch(
        allocate(Tier::device, device_->scratch_bytes(ops::Linear{square, square, {}, {}, square})));
  }

  // What the adapters change in each half of the result. Forward, a module without one changes by nothing.
  void expect_mean_change(Call call, double term, bool in_pairs = false) {
    StreamThatAsksForPairs asking(*stream_);
    Stream& stream = in_pairs ? asking : *stream_;
    const std::vector<float> without = result_of(call, 0, stream), with = result_of(call, kFactor, stream);
    std::array<double, 2> change = {};
    for (size_t i = 0; i < with.size(); ++i)
      change.at(i % kWidth / kHalf) += (with[i] - without[i]) / (kTokens * kHalf);
    const double first_term = GetParam() || call >= Call::backward_input ? term : 0;
    EXPECT_NEAR(change[0], first_term, 0.1 * first_term);
    EXPECT_NEAR(change[1], term, 0.1 * term);
  }

 private:
  std::vector<float> result_of(Call call, float factor, Stream& stream) {
    Model model;
    model.tuning.lora = {.rank = kRank, .alpha = kRank, .targets = GetParam() ? Words{} : Words{"up"}};
    UnitGroups groups(model);
    ActivationLayout layout(model.share);
    const Linear linear =
        Linear::split_by_outputs({.names = {"gate", "up"}}, kWidth, {kHalf, kHalf}, groups, layout);
    groups.finish();

    std::vector<BoundGroup> bound;
    bound.reserve(model.groups.size());
    for (const ParameterGroup& group : model.groups) {
      bound.push_back({&group, group.frozen() ? uniform("weight", 1, group.elements(), -0.25F, 0.25F)
                                              : uniform("adapters", 1, group.elements(), factor, factor)});
    }
    UnitContext context = {.stream = &stream, .shape = {.dtype = DType::bf16}, .groups = bound};
    context.batch.ids.columns = kTokens;
    for (const Region region : {Region::kept, Region::pending}) {
      context.regions.at(static_cast<int>(region)) =
          allocate(Tier::device, layout.bytes(region, kTokens, DType::bf16)).data();
    }

    const Tensor x = uniform("x", kTokens, kWidth, 0, 2);
    const Tensor y = uniform("y", kTokens, kWidth, NAN, NAN);  // so that nothing may add to what it held
    switch (call) {
      case Call::forward:
        linear.forward(context, x, y);
        break;
      case Call::forward_with_residual:
        linear.forward(context, x, y, uniform("residual", kTokens, kWidth, -8, 8));
        break;
      case Call::forward_into:
        linear.forward_into(
            context, x, y,
            ops::Activation{ops::ActivationKind::silu, y, uniform("out", kTokens, kHalf, 0, 0)});
        break;
      case Call::backward_input:
        linear.backward_input(context, x, y);
        break;
      case Call::backward_into:
        linear.backward_into(
            context, x, y,
            ops::ActivationBackward{ops::ActivationKind::silu, x, y, uniform("out", kTokens, kWidth, 0, 0)});
        break;
    }
    return download(y);
  }

  std::span<std::byte> allocate(Tier tier, int64_t bytes) {
    return arenas_.emplace_back(device_->allocate(tier, bytes))->bytes();
  }

  Tensor uniform(std::string_view name, int64_t rows, int64_t columns, float low, float high) {
    const int64_t bytes = rows * columns * size_of(DType::bf16);
    const Tensor staged = Tensor::matrix(allocate(Tier::host, bytes).data(), DType::bf16, rows, columns);
    const uint64_t key = random_key(1, name);
    for (int64_t i = 0; i < staged.elements(); ++i)
      staged.as<uint16_t>()[i] =
          float_to_bf16(low + (high - low) * static_cast<float>(random_uniform(key, i)));
    const Tensor tensor = Tensor::matrix(allocate(Tier::device, bytes).data(), DType::bf16, rows, columns);
    stream_->copy(staged.data, tensor.data, bytes);
    return tensor;
  }

  std::vector<float> download(const Tensor& tensor) {
    Tensor staged = tensor;
    staged.data = allocate(Tier::host, tensor.extent_bytes()).data();
    stream_->copy(tensor.data, staged.data, tensor.extent_bytes());
    stream_->synchronize();
    std::vector<float> values(tensor.elements());
    std::transform(staged.as<uint16_t>(), staged.as<uint16_t>() + values.size(), values.begin(),
                   bf16_to_float);
    return values;
  }

  std::unique_ptr<Device> device_;
  std::vector<std::unique_ptr<Arena>> arenas_;
  std::unique_ptr<Stream> stream_;  // last, so that its work ends before the memory goes
};

TEST_P(LoraRounding, SmallTermSurvivesForward) {
  expect_mean_change(Call::forward, kTermPerColumn * kWidth);
}

TEST_P(LoraRounding, SmallTermSurvivesBesideAResidual) {
  expect_mean_change(Call::forward_with_residual, kTermPerColumn * kWidth);
}

TEST_P(LoraRounding, SmallTermSurvivesBeforeAnActivation) {
  for (const bool in_pairs : {false, true})
    expect_mean_change(Call::forward_into, kTermPerColumn * kWidth, in_pairs);
}

TEST_P(LoraRounding, SmallTermSurvivesBackward) {
  const double term = kTermPerColumn * (GetParam() ? kWidth : kHalf);
  expect_mean_change(Call::backward_input, term);
  expect_mean_change(Call::backward_into, term, /*in_pairs=*/true);
}

INSTANTIATE_TEST_SUITE_P(, LoraRounding, testing::Bool(),
                         [](const auto& info) { return info.param ? "BothModules" : "OneModule"; });

}  // namespace
}  // namespace strata::models
