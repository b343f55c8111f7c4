// Which attention takes what, on each GPU and with each cuDNN, and that the operands reach cuDNN as its
// graphs describe them.

#include <cmath>
#include <numeric>

#include "core/conformance/conformance.h"
#include "core/cuda/plugin_loader.h"
#include "tests/core/cuda/attention/cudnn_stand_in.h"
#include "tests/emulator/emulator.h"
#include "tests/support.h"

namespace strata::cuda {
namespace {

using cudnn::Layout;

constexpr ops::AttentionShape kShape = {4, 2, 16, 0, 0.25F};

class AttentionChoice : public testing::Test {
 protected:
  void open(int architecture, int version, CudaAttention attention = CudaAttention::fastest) {
    arenas_.clear();
    device_.reset();
    emulator::reset();
    cudnn_ = std::make_shared<cudnn::StandIn>(architecture, version);
    device_ = open_cuda_device({.emulated = true, .attention = attention, .cudnn = cudnn_});
  }

  std::vector<conformance::Failure> self_test(const ops::AttentionShape& shape = kShape) {
    return conformance::run_cases(*device_, conformance::attention_cases(shape, DType::bf16));
  }

  Tensor zeros(DType dtype, int64_t rows, int64_t columns) {
    const std::span<std::byte> bytes =
        arenas_.emplace_back(device_->allocate(Tier::device, rows * columns * size_of(dtype)))->bytes();
    std::fill_n(emulator::backing(bytes.data()), bytes.size(), std::byte{0});
    return Tensor::matrix(bytes.data(), dtype, rows, columns);
  }

  // In a job whose sequences have 128 tokens.
  ops::Attention forward_over(const std::vector<int32_t>& lengths) {
    const Tensor offsets = zeros(DType::i32, 1, std::ssize(lengths) + 1);
    auto* starts = reinterpret_cast<int32_t*>(emulator::backing(offsets.data));
    std::partial_sum(lengths.begin(), lengths.end(), starts + 1);
    const int64_t tokens = starts[lengths.size()];
    const Tensor kv = zeros(DType::bf16, tokens, 32);
    return {kShape, {offsets, starts, 128},         zeros(DType::bf16, tokens, 64), kv,
            kv,     zeros(DType::bf16, tokens, 64), zeros(DType::f32, tokens, 4)};
  }

  std::shared_ptr<cudnn::StandIn> cudnn_;
  std::unique_ptr<Device> device_;
  std::vector<std::unique_ptr<Arena>> arenas_;
};

TEST_F(AttentionChoice, EveryGpuFusesEveryBatch) {
  struct Row {
    int architecture, version;
    bool takes_packed;
    std::string_view reason;
  };
  for (const Row& row :
       {Row{80, 91000, false, "pad"}, Row{89, 92500, false, "pad"}, Row{120, 92500, false, "pad"},
        Row{90, 91900, false, "9.25"}, Row{90, 92500, true, "9.25.0"}, Row{100, 92501, true, "9.25.1"}}) {
    SCOPED_TRACE(fmt::format("sm_{}, cuDNN {}", row.architecture, row.version));
    open(row.architecture, row.version);
    for (const conformance::Failure& failure : self_test())
      ADD_FAILURE() << failure.name << ": " << failure.message;
    // Each direction of one case. The others have too many documents for cuDNN, and so test Strata's
    // kernels.
    EXPECT_EQ(cudnn_->launches[Layout::dense], 2);
    EXPECT_EQ(cudnn_->launches[Layout::packed], row.takes_packed ? 2 : 0);
    const std::string description = device_->describe_attention(kShape, DType::bf16);
    EXPECT_TRUE(mentions(description, {"cuDNN", "not deterministic", row.reason}));
    EXPECT_EQ(description.find("Strata") == std::string::npos, row.takes_packed) << description;
  }
}

TEST_F(AttentionChoice, StrataTakesWhatCudnnDoesNot) {
  for (const ops::AttentionShape& shape : {ops::AttentionShape{1, 1, 136, 0, 0.1F},
                                           {1, 1, 16, 0, 1, 8},
                                           {1, 1, 16, 0, 1, 16, 30},
                                           {1, 1, 16, 0, 1, 16, 0, true}}) {
    open(100, 92500);
    EXPECT_TRUE(self_test(shape).empty());
    EXPECT_TRUE(cudnn_->launches.empty());
    EXPECT_TRUE(device_->describe_attention(shape, DType::bf16).starts_with("Strata's fused attention ("));
  }
}

TEST_F(AttentionChoice, FallingBackToTilesIsSaidWithItsCauseAndCost) {
  open(90, 92500);
  EXPECT_TRUE(
      mentions(device_->describe_attention({1, 1, 20, 0, 1}, DType::bf16), {"tiled", "7 times", "20"}));
  EXPECT_TRUE(mentions(device_->describe_attention(kShape, DType::f32), {"tiled", "bf16"}));
}

TEST_F(AttentionChoice, DeterministicJobsNeverMeetCudnn) {
  open(90, 92500, CudaAttention::fused);
  EXPECT_TRUE(self_test().empty());
  EXPECT_EQ(cudnn_->compilations, 0);
  EXPECT_EQ(device_->describe_attention(kShape, DType::bf16), "Strata's fused attention");
}

TEST_F(AttentionChoice, AFallbackFailsItsCase) {
  open(80, 92500);
  cudnn_->fails_to_compile = true;
  const std::vector<conformance::Failure> failures = self_test();
  ASSERT_EQ(failures.size(), 1);
  EXPECT_EQ(failures[0].remedy, conformance::Remedy::other_attention);
  EXPECT_TRUE(mentions(failures[0].message, {"compiling", "Strata's fused attention", "arithmetic"}));
  cudnn_->fails_to_compile = false;
  EXPECT_EQ(self_test().size(), 1);  // it is not tried again
  EXPECT_EQ(cudnn_->compilations, 0);
}

TEST_F(AttentionChoice, NothingIsCompiledAfterTheStart) {
  open(90, 92500);
  const ops::Attention full = forward_over({128, 128});
  ASSERT_EQ(device_->prepare(full), "");
  EXPECT_EQ(cudnn_->compilations, 2);

  const std::unique_ptr<Stream> stream = device_->create_stream(StreamKind::compute);
  stream->set_scratch(
      arenas_.emplace_back(device_->allocate(Tier::device, device_->scratch_bytes(full)))->bytes());
  for (const std::vector<int32_t>& lengths :
       {std::vector{128, 128}, {128}, {5, 11}, {100, 100, 56}, std::vector(32, 2), std::vector(33, 2)}) {
    const ops::Attention op = forward_over(lengths);
    stream->launch(op);
    stream->synchronize();
    // All scores are 0, so the last query's total is its number of keys.
    const auto* log_sum_exp = reinterpret_cast<const float*>(emulator::backing(op.log_sum_exp.data));
    EXPECT_NEAR(log_sum_exp[op.log_sum_exp.elements() - 1], std::log(lengths.back()), 1e-5);
  }
  EXPECT_EQ(cudnn_->compilations, 2);
  EXPECT_EQ(cudnn_->launches, (std::map<Layout, int>{{Layout::dense, 1}, {Layout::packed, 4}}));
}

}  // namespace
}  // namespace strata::cuda
