// What the conformance suite leaves open about the experts' kernels: which of them run, and what they touch.

#include <cstring>

#include "core/conformance/conformance.h"
#include "core/cuda/plugin_loader.h"
#include "core/random.h"
#include "tests/emulator/emulator.h"
#include "tests/support.h"

namespace strata {
namespace {

// Those that a job runs on a real GPU before it starts.
std::vector<conformance::Case> grouped_self_test() {
  std::vector<conformance::Case> cases = conformance::kernel_cases(conformance::Depth::quick);
  std::ranges::copy(conformance::many_tile_cases(), std::back_inserter(cases));
  std::erase_if(cases, [](const conformance::Case& each) { return !each.name.starts_with("grouped"); });
  return cases;
}

TEST(GroupedProducts, PassTheSelfTest) {
  emulator::reset({.seed = 2});
  for (const auto& failure :
       conformance::run_cases(*open_cuda_device({.emulated = true}), grouped_self_test()))
    ADD_FAILURE() << failure.name << ": " << failure.message;
}

TEST(GroupedProducts, NeedNoTensorCoresAfterTheirRemedy) {
  std::vector<conformance::Case> cases = grouped_self_test();
  std::erase_if(cases, [](const conformance::Case& each) { return !each.name.ends_with("_aligned_bf16"); });
  emulator::reset({.faulty_tensor_cores = true});
  const auto failures = conformance::run_cases(*open_cuda_device({.emulated = true}), cases);
  EXPECT_GE(failures.size(), 3);
  EXPECT_EQ(failures.size(), cases.size());
  for (const conformance::Failure& failure : failures)
    EXPECT_EQ(failure.remedy, conformance::Remedy::unfused_products);
  EXPECT_TRUE(
      conformance::run_cases(*open_cuda_device({.emulated = true, .fuses_products = false}), cases).empty());
}

// Two experts with 3 and 5 rows, each token with one route, in bf16.
class ExpertLayer : public testing::Test {
 protected:
  static constexpr int64_t kTokens = 8, kWidth = 72, kHidden = 80;
  static constexpr ops::ExpertCurve kCurve{ops::ExpertCurve::Kind::gelu_tanh};

  static std::unique_ptr<Device> counting_device() {
    emulator::reset({.count_traffic = true});
    return open_cuda_device({.emulated = true});
  }

  ExpertLayer() {
    stream_->set_scratch(arenas_.emplace_back(device_->allocate(Tier::device, kMiB))->bytes());
  }

  Tensor matrix(DType dtype, int64_t rows, int64_t columns) {
    arenas_.push_back(device_->allocate(Tier::device, rows * columns * size_of(dtype)));
    return Tensor::matrix(arenas_.back()->bytes().data(), dtype, rows, columns);
  }

  Tensor random(int64_t rows, int64_t columns, DType dtype = DType::bf16) {
    const Tensor tensor = matrix(dtype, rows, columns);
    std::vector<float> values(rows * columns);
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = static_cast<float>(random_uniform(arenas_.size(), i) - 0.5);
    encode_floats(values.data(), dtype, std::ssize(values), emulator::backing(tensor.data));
    return tensor;
  }

  Tensor integers(int64_t rows, const std::vector<int32_t>& values) {
    const Tensor tensor = matrix(DType::i32, rows, std::ssize(values) / rows);
    std::memcpy(emulator::backing(tensor.data), values.data(), tensor.extent_bytes());
    return tensor;
  }

  // The kernels since the last call, without fills.
  std::vector<emulator::Traffic> kernels() {
    stream_->synchronize();
    std::vector<emulator::Traffic> all = emulator::take_traffic();
    std::erase_if(all, [](const emulator::Traffic& each) { return each.name == "cudaMemsetAsync"; });
    return all;
  }

  static bool same_bits(const Tensor& a, const Tensor& b) {
    return std::memcmp(emulator::backing(a.data), emulator::backing(b.data), a.extent_bytes()) == 0;
  }

  ops::GroupedLinear up() const {
    return {.rows = rows_, .x = x_, .gathers = true, .weight = up_, .y = raised_};
  }
  ops::GroupedLinear down_backward() const {
    return {.rows = rows_, .x = x_, .gathers = true, .weight = down_, .backward = true, .y = dy_};
  }
  ops::ExpertActivationBackward activation_backward() {
    return {rows_,
            kCurve,
            raised_,
            dy_,
            weights_,
            random(kTokens, 2 * kHidden),
            random(kTokens, kHidden),
            random(kTokens, 1, DType::f32)};
  }

  std::unique_ptr<Device> device_ = counting_device();
  std::vector<std::unique_ptr<Arena>> arenas_;
  std::unique_ptr<Stream> stream_ = device_->create_stream(StreamKind::compute);
  ops::ExpertRows rows_{integers(1, {0, 3, 8}), integers(1, {1, 4, 6, 0, 2, 3, 5, 7}), 1, {0, kTokens}};
  Tensor x_ = random(kTokens, kWidth), up_ = random(2 * (2 * kHidden), kWidth),
         down_ = random(2 * kWidth, kHidden);
  Tensor raised_ = random(kTokens, 2 * kHidden), dy_ = random(kTokens, kHidden);
  Tensor weights_ = random(kTokens, 1, DType::f32);
};

// Recomputation may run the activation alone, on the product that the pair has kept.
TEST_F(ExpertLayer, TheForwardPairIsOneKernelWithTheBitsOfTwo) {
  const Tensor fused = random(kTokens, kHidden), alone = random(kTokens, kHidden);
  stream_->launch_pair(up(), ops::ExpertActivation{rows_, kCurve, raised_, fused});
  EXPECT_EQ(kernels().size(), 1);
  stream_->launch(ops::ExpertActivation{rows_, kCurve, raised_, alone});
  stream_->synchronize();
  EXPECT_TRUE(same_bits(fused, alone));
}

TEST_F(ExpertLayer, TheBackwardPairNeverStoresItsProduct) {
  const ops::ExpertActivationBackward fused = activation_backward(), alone = activation_backward();
  stream_->launch_pair(down_backward(), fused);
  const std::vector<emulator::Traffic> launches = kernels();
  ASSERT_EQ(launches.size(), 2);
  constexpr int64_t kDotBytes = kTokens * divide_up(kHidden, 64) * 4;
  EXPECT_EQ(launches[0].written_bytes, fused.dx.extent_bytes() + fused.weighted.extent_bytes() + kDotBytes);
  EXPECT_EQ(launches[1].read_bytes, kDotBytes + rows_.routes.extent_bytes() + 2 * 4);
  stream_->launch(down_backward());
  stream_->launch(alone);
  stream_->synchronize();
  EXPECT_TRUE(same_bits(fused.dx, alone.dx) && same_bits(fused.weighted, alone.weighted));
}

TEST_F(ExpertLayer, AWindowWithoutRowsReadsOnlyOffsets) {
  rows_.window = {kTokens, kTokens};
  stream_->launch_pair(up(), ops::ExpertActivation{rows_, kCurve, raised_, dy_});
  stream_->launch_pair(down_backward(), activation_backward());
  stream_->launch(ops::GroupedLinearBackwardWeights{.rows = rows_,
                                                    .dy = raised_,
                                                    .x = x_,
                                                    .gathers_x = true,
                                                    .dweight = random(up_.rows, kWidth, DType::f32),
                                                    .dbias = random(1, up_.rows, DType::f32),
                                                    .accumulate = true});
  stream_->launch(ops::CombineRoutes{rows_, integers(kTokens, {3, 0, 4, 5, 1, 6, 2, 7}),
                                     random(kTokens, kWidth), weights_, x_, true});
  const std::vector<emulator::Traffic> launches = kernels();
  EXPECT_EQ(launches.size(), 6);
  for (const emulator::Traffic& each : launches) {
    EXPECT_LE(each.read_bytes, rows_.offsets.extent_bytes()) << each.name;
    EXPECT_EQ(each.written_bytes, 0) << each.name;
  }
}

}  // namespace
}  // namespace strata
