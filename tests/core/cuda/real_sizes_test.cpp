// Launch geometry and index arithmetic at real sizes, past 2^31 elements. The emulator checks each launch's
// limits and runs the blocks at both ends of its grid, over memory that starts as zeros. Each test fills the
// far end of its inputs, and expects a value worked out by hand at the far end of its outputs.

#include <cmath>
#include <cstring>

#include "core/cuda/plugin_loader.h"
#include "tests/emulator/emulator.h"
#include "tests/support.h"

namespace strata {
namespace {

// The logits of Qwen2.5, and a layer of Llama-3-70B.
constexpr int64_t kTokens = 16384;
constexpr int64_t kVocabulary = 151936;
constexpr int64_t kWidth = 8192;
constexpr int64_t kHidden = 28672;
constexpr int64_t kManyTokens = 17 * kTokens;             // times kWidth, more than 2^31
constexpr int64_t kParameters = 5 * kWidth * 131072 + 3;  // more than 2^32

class RealSizes : public testing::Test {
 protected:
  RealSizes() {
    emulator::reset({.edge_blocks = 2});
    device_ = open_cuda_device({.emulated = true});
    stream_ = device_->create_stream(StreamKind::compute);
  }

  Tensor zeros(DType dtype, int64_t rows, int64_t columns) {
    arenas_.push_back(device_->allocate(Tier::device, rows * columns * size_of(dtype)));
    return Tensor::matrix(arenas_.back()->bytes().data(), dtype, rows, columns);
  }

  // The last `count` elements, or else the last row, hold `value`.
  Tensor ending_in(float value, DType dtype, int64_t rows, int64_t columns, int64_t count = 0) {
    const Tensor tensor = zeros(dtype, rows, columns);
    const std::vector<float> values(count == 0 ? columns : count, value);
    encode_floats(values.data(), dtype, std::ssize(values), from_end(tensor, std::ssize(values)));
    return tensor;
  }

  Tensor ids_ending_in(int32_t id, int64_t count) {
    const Tensor tensor = zeros(DType::i32, 1, count);
    std::memcpy(from_end(tensor, 1), &id, sizeof id);
    return tensor;
  }

  void run(const Op& op) {
    stream_->set_scratch(
        arenas_.emplace_back(device_->allocate(Tier::device, device_->scratch_bytes(op)))->bytes());
    stream_->launch(op);
    stream_->synchronize();
  }

  static std::byte* from_end(const Tensor& tensor, int64_t elements) {
    return emulator::backing(tensor.data + tensor.extent_bytes() - elements * size_of(tensor.dtype));
  }

  static float last(const Tensor& tensor, int64_t back = 1) {
    float value = 0;
    decode_floats(from_end(tensor, back), tensor.dtype, 1, &value);
    return value;
  }

 private:
  std::unique_ptr<Device> device_;
  std::vector<std::unique_ptr<Arena>> arenas_;
  std::unique_ptr<Stream> stream_;
};

constexpr DType kBf16 = DType::bf16;
constexpr DType kF32 = DType::f32;

TEST_F(RealSizes, CrossEntropy) {
  const Tensor logits = ending_in(12, kBf16, kTokens, kVocabulary, 2);
  const Tensor losses = zeros(kF32, 1, kTokens);
  run(ops::CrossEntropy{logits, ids_ending_in(kVocabulary - 1, kTokens), kVocabulary, losses, true});
  const double probability = std::exp(12.0) / (2 * std::exp(12.0) + kVocabulary - 2);
  EXPECT_NEAR(last(losses), -std::log(probability), 1e-5);
  EXPECT_NEAR(last(logits), probability - 1, 0x1p-8);
  EXPECT_NEAR(last(logits, 2), probability, 0x1p-9);
}

TEST_F(RealSizes, ProductsOfTheHead) {
  const Tensor x = ending_in(2, kBf16, kTokens, kWidth);
  const Tensor weight = ending_in(0.5, kBf16, kVocabulary, kWidth);
  const Tensor y = zeros(kBf16, kTokens, kVocabulary);
  run(ops::Linear{.x = x, .weight = weight, .y = y});
  EXPECT_EQ(last(y), kWidth);

  const Tensor dy = ending_in(3, kBf16, kTokens, kVocabulary);
  const Tensor dx = zeros(kBf16, kTokens, kWidth);
  run(ops::LinearBackwardInput{dy, weight, dx});
  EXPECT_EQ(last(dx), 1.5);

  const Tensor dweight = ending_in(1, kF32, kVocabulary, kWidth);
  const Tensor dbias = ending_in(1, kF32, 1, kVocabulary);
  run(ops::LinearBackwardWeights{dy, x, dweight, dbias, true});
  EXPECT_EQ(last(dweight), 7);
  EXPECT_EQ(last(dbias), 4);
}

TEST_F(RealSizes, Lora) {
  const auto one = [](const ConstTensor& weight) {
    return ops::LoraMatrices{.places = {{{weight, {0, kWidth}, {0, 16}}}}, .count = 1};
  };
  const Tensor narrow = zeros(kBf16, kManyTokens, 16), copy = zeros(kBf16, kManyTokens, 16);
  run(ops::LoraShrink{ending_in(2, kBf16, kManyTokens, kWidth),
                      one(ending_in(0.5, kBf16, 16, kWidth)),
                      0.25F,
                      narrow,
                      {ending_in(3, kBf16, kManyTokens, 16), copy}});
  EXPECT_EQ(last(narrow), kWidth / 4);
  EXPECT_EQ(last(copy), 3);

  const Tensor y = zeros(kBf16, kManyTokens, 2 * kWidth);
  const ops::LoraMatrices two = {.places = {{{zeros(kBf16, kWidth, 8), {0, kWidth}, {0, 8}},
                                             {ending_in(4, kBf16, kWidth, 8), {kWidth, kWidth}, {8, 8}}}},
                                 .count = 2};
  run(ops::LoraExpand{narrow, two, y});
  EXPECT_EQ(last(y), kWidth);
}

TEST_F(RealSizes, Norm) {
  const Tensor y = zeros(kBf16, kManyTokens, kWidth);
  for (const int64_t width : {kWidth, int64_t{128}}) {
    const float weight = width == kWidth ? 3 : 5;
    run(ops::Norm{.epsilon = 1e-6F,
                  .x = ending_in(-2, kBf16, kManyTokens, kWidth),
                  .weight = ending_in(weight, kBf16, 1, width),
                  .y = y});
    EXPECT_EQ(last(y), -weight);
  }
}

// A few blocks share all the rows, so this takes few rows that lie far apart.
TEST_F(RealSizes, NormBackward) {
  const auto spread = [&](float value, int64_t count) {
    constexpr int64_t stride = (int64_t{1} << 30) + 64;
    return ending_in(value, kBf16, 5, stride, count).slice_columns(stride - kWidth, kWidth);
  };
  const Tensor dx = spread(0, 1);
  const Tensor dweight = zeros(kF32, 1, kWidth);
  run(ops::NormBackward{.epsilon = 1e-6F,
                        .x = spread(2, kWidth),
                        .weight = ending_in(1, kBf16, 1, kWidth),
                        .dy = spread(8, kWidth / 2),
                        .dresidual = spread(1, 1),
                        .dx = dx,
                        .dweight = dweight});
  EXPECT_EQ(last(dx), (8 - 4) / 2 + 1);
  EXPECT_NEAR(last(dweight), 8, 1e-5);
}

TEST_F(RealSizes, Rope) {
  const Tensor x = ending_in(2, kBf16, kManyTokens, kWidth);
  const Tensor table = ending_in(1, kF32, 131072, 128, 64);  // the last position turns by a right angle
  run(ops::Rope{x, ids_ending_in(131071, kManyTokens), table});
  EXPECT_EQ(last(x), 2);
  EXPECT_EQ(last(x, 65), -2);
}

TEST_F(RealSizes, GatedActivation) {
  constexpr int64_t tokens = 5 * kTokens;
  const double sigmoid = 1 / (1 + std::exp(-2.0));
  const Tensor x = ending_in(2, kBf16, tokens, 2 * kHidden);
  const Tensor y = zeros(kBf16, tokens, kHidden);
  run(ops::Activation{ops::ActivationKind::silu, x, y});
  EXPECT_NEAR(last(y), 4 * sigmoid, 0x1p-7);

  const Tensor dx = zeros(kBf16, tokens, 2 * kHidden);
  run(ops::ActivationBackward{ops::ActivationKind::silu, x, ending_in(1, kBf16, tokens, kHidden), dx});
  EXPECT_NEAR(last(dx), 2 * sigmoid, 0x1p-8);
  EXPECT_NEAR(last(dx, kHidden + 1), 2 * sigmoid * (3 - 2 * sigmoid), 0x1p-7);
}

TEST_F(RealSizes, Embedding) {
  constexpr int32_t entries = 2 * kVocabulary;
  const Tensor y = zeros(kBf16, kManyTokens, kWidth);
  run(ops::Embedding{ids_ending_in(entries - 1, kManyTokens), ending_in(3, kBf16, entries, kWidth), y});
  EXPECT_EQ(last(y), 3);

  const Tensor dtable = ending_in(1, kF32, entries, kWidth);
  constexpr int64_t tokens = kTokens + 16;  // more than are sorted at once
  run(ops::EmbeddingBackward{ids_ending_in(entries - 1, tokens), ending_in(3, kBf16, tokens, kWidth),
                             dtable});
  EXPECT_EQ(last(dtable), 4);
}

// All scores are 0. The first block has the last queries of head 0, and the last block the last keys.
TEST_F(RealSizes, Attention) {
  constexpr int32_t length = 256;
  const ops::AttentionShape shape{.heads = 64, .kv_heads = 64, .head_size = 128, .scale = 1};
  std::vector<int32_t> starts;
  for (int32_t start = 0; start <= kManyTokens; start += length) starts.push_back(start);
  const Tensor offsets = zeros(DType::i32, 1, std::ssize(starts));
  std::memcpy(from_end(offsets, offsets.columns), starts.data(), offsets.extent_bytes());
  const ops::Documents documents{offsets, starts.data(), length};
  const auto matrix = [&] { return zeros(kBf16, kManyTokens, kWidth); };
  const Tensor q = matrix(), v = ending_in(3 * length, kBf16, kManyTokens, kWidth), y = matrix(),
               dv = matrix();
  const Tensor log_sum_exp = zeros(kF32, kManyTokens, shape.heads);
  run(ops::Attention{shape, documents, q, q, v, y, log_sum_exp});
  EXPECT_EQ(last(y, kWidth), 3);
  EXPECT_FLOAT_EQ(last(log_sum_exp, shape.heads), std::log(float{length}));

  // The last head's log-sum-exp is still 0, so its probabilities are 1.
  run(ops::AttentionBackward{shape, documents, q, q, v, y, log_sum_exp, v, matrix(), matrix(), dv});
  EXPECT_EQ(last(dv), 3 * length);
}

TEST_F(RealSizes, Sum) {
  const Tensor total = zeros(DType::f64, 1, 1);
  run(ops::Sum{ending_in(3, kF32, 1, kParameters, 100), true, total});
  double value = 0;
  std::memcpy(&value, from_end(total, 1), sizeof value);
  EXPECT_EQ(value, 900);
}

TEST_F(RealSizes, AdamW) {
  const auto slab = [&](float value) { return ending_in(value, kF32, 1, kParameters, 16); };
  const Tensor working = zeros(kBf16, 1, kParameters);
  run(ops::AdamW{
      .coefficients = {.one_minus_beta1 = 0.5, .one_minus_beta2 = 0.25, .decay = 0.5, .step_size = 1},
      .decayed_elements = kParameters - 5,
      .gradient = slab(4),
      .master = slab(8),
      .m = slab(0),
      .v = slab(0),
      .working = working});
  EXPECT_EQ(last(working), 7);
  EXPECT_EQ(last(working, 5), 7);
  EXPECT_EQ(last(working, 6), 3);
}

// Only the last expert has a row, which is the last of all, and whose token is the last too.
TEST_F(RealSizes, Experts) {
  constexpr int64_t kExperts = 1024, kIn = 2048, kOut = 1040, kRows = 2 * 1050000;
  const Tensor offsets = zeros(DType::i32, 1, kExperts + 1);
  std::vector<int32_t> starts(kExperts + 1, kRows - 1);
  starts.back() = kRows;
  std::memcpy(from_end(offsets, kExperts + 1), starts.data(), offsets.extent_bytes());
  const ops::ExpertRows rows{offsets, ids_ending_in(kRows - 1, kRows), 2, {0, kRows}};
  const Tensor x = ending_in(2, kBf16, kRows / 2, kIn), weight = ending_in(0.5, kBf16, kExperts * kOut, kIn);
  const Tensor y = zeros(kBf16, kRows, kOut), dx = zeros(kBf16, kRows, kIn);
  const Tensor dweight = ending_in(8, kF32, kExperts * kOut, kIn);

  run(ops::GroupedLinear{.rows = rows, .x = x, .gathers = true, .weight = weight, .y = y});
  EXPECT_EQ(last(y), kIn);
  EXPECT_EQ(last(y, 2), 0);
  run(ops::GroupedLinear{.rows = rows, .x = y, .weight = weight, .backward = true, .y = dx});
  EXPECT_EQ(last(dx), kIn / 2);
  run(ops::GroupedLinearBackwardWeights{
      .rows = rows, .dy = y, .x = x, .gathers_x = true, .dweight = dweight, .accumulate = true});
  EXPECT_EQ(last(dweight), 8 + 2 * kIn);
}

TEST_F(RealSizes, Convert) {
  const Tensor y = zeros(kBf16, 1, kParameters);
  run(ops::Convert{ending_in(3, kF32, 1, kParameters, 16), y});
  EXPECT_EQ(last(y), 3);
  EXPECT_EQ(last(y, 16), 3);
  EXPECT_EQ(last(y, 17), 0);
}

}  // namespace
}  // namespace strata
