// Holds a layer's products in FP8 to torchao's, which tests/references/make_fp8_reference.py has stored.
// Built twice: for the CPU and the emulator.

#include <algorithm>
#include <cmath>
#include <map>

#include "core/file.h"
#include "models/files/safetensors.h"
#include "models/layers/linear.h"
#include "tests/support.h"

#ifdef STRATA_TEST_ON_EMULATOR
#include "core/cuda/plugin_loader.h"
#include "tests/emulator/emulator.h"
#else
#include "core/cpu/cpu_device.h"
#endif

namespace strata::models {
namespace {

class Fp8Linear : public testing::Test {
 protected:
  using Values = std::map<std::string, std::vector<float>>;

  static constexpr int64_t kRealRows = 27, kRows = 32, kInputs = 32, kOutputs = 48;

  void SetUp() override {
#ifdef STRATA_TEST_ON_EMULATOR
    emulator::reset();
    device_ = open_cuda_device({.emulated = true});
#else
    device_ = open_cpu_device({.threads = 1});
#endif
    stream_ = device_->create_stream(StreamKind::compute);
    const char* path = "tests/references/fp8_linear.safetensors";
    const std::string bytes = read_file(path, kMiB);
    for (const StoredTensor& tensor : read_safetensors_header(File::open(path))) {
      std::vector<float>& values = stored_[tensor.name] = std::vector<float>(tensor.bytes / 4);
      decode_floats(bytes.data() + tensor.offset, DType::f32, std::ssize(values), values.data());
    }
  }

  // y, dx and dweight, of the stored operands and some rows of padding that are far larger.
  Values results() {
    Model model;
    UnitGroups groups(model);
    ActivationLayout layout(model.share);
    const Linear linear = Linear::split_by_outputs({.names = {"up"}}, kInputs, {kOutputs}, groups, layout);
    groups.finish();
    const int64_t elements = model.groups[0].elements();
    const BoundGroup bound = {model.groups.data(), upload(stored_["weight"], 1, elements),
                              upload({}, 1, elements, DType::f32)};
    UnitContext context = {.stream = stream_.get(),
                           .shape = {.tokens = kRows, .dtype = DType::bf16, .fp8_products = true},
                           .groups = {&bound, 1}};
    context.batch.ids.columns = kRows;
    context.batch.real_tokens = kRealRows;
    for (int region = 0; region < kRegionCount; ++region) {
      context.regions.at(region) =
          allocate(Tier::device, layout.bytes_with_fp8(static_cast<Region>(region), kRows, DType::bf16))
              .data();
    }
    const Tensor x = upload(stored_["x"], kRows, kInputs), dy = upload(stored_["dy"], kRows, kOutputs);
    const Tensor y = upload({}, kRows, kOutputs), dx = upload({}, kRows, kInputs);
    stream_->set_scratch(
        allocate(Tier::device, device_->scratch_bytes(ops::Fp8Product{.a = y, .b = y, .y = y})));
    linear.forward(context, x, y);
    linear.backward_input(context, dy, dx);
    linear.backward_weights(context, x, dy);
    return {{"y", download(y)}, {"dx", download(dx)}, {"dweight", download(bound.gradients)}};
  }

  // Within the rounding of the result, and that of fp32 sums of terms as large as the row's largest.
  void expect_row(const Values& actual, const std::string& name, int64_t row) {
    const int64_t columns = name == "y" ? kOutputs : kInputs;
    const std::span expected = std::span(stored_[name]).subspan(row * columns, columns);
    const float largest = std::abs(std::ranges::max(expected, {}, [](float each) { return std::abs(each); }));
    for (int64_t i = 0; i < columns; ++i) {
      ASSERT_NEAR(actual.at(name)[row * columns + i], expected[i],
                  (name == "dweight" ? 0 : 0x1p-8 * std::abs(expected[i])) + 0x1p-21 * largest)
          << name << "[" << row << ", " << i << "]";
    }
  }

  Values stored_;

 private:
  std::span<std::byte> allocate(Tier tier, int64_t bytes) {
    return arenas_.emplace_back(device_->allocate(tier, bytes))->bytes();
  }

  Tensor upload(std::vector<float> values, int64_t rows, int64_t columns, DType dtype = DType::bf16) {
    values.resize(rows * columns, 1e6F);
    const int64_t bytes = rows * columns * size_of(dtype);
    std::byte* staged = allocate(Tier::host, bytes).data();
    encode_floats(values.data(), dtype, rows * columns, staged);
    const Tensor tensor = Tensor::matrix(allocate(Tier::device, bytes).data(), dtype, rows, columns);
    stream_->copy(staged, tensor.data, bytes);
    return tensor;
  }

  std::vector<float> download(const Tensor& tensor) {
    std::byte* staged = allocate(Tier::host, tensor.extent_bytes()).data();
    stream_->copy(tensor.data, staged, tensor.extent_bytes());
    stream_->synchronize();
    std::vector<float> values(tensor.elements());
    decode_floats(staged, tensor.dtype, tensor.elements(), values.data());
    return values;
  }

  std::unique_ptr<Device> device_;
  std::vector<std::unique_ptr<Arena>> arenas_;
  std::unique_ptr<Stream> stream_;  // last, so that its work ends before the memory goes
};

TEST_F(Fp8Linear, MatchesTorchao) {
  const Values actual = results();
  for (int64_t row = 0; row < kRealRows; ++row) {
    expect_row(actual, "y", row);
    expect_row(actual, "dx", row);
  }
  for (int64_t row = 0; row < kOutputs; ++row) expect_row(actual, "dweight", row);
}

TEST_F(Fp8Linear, PassesAnInfinityOnWithoutScalingByIt) {
  constexpr int64_t kSpoilt = 13;
  stored_["x"][kSpoilt * kInputs] = INFINITY;
  stored_["dy"][kSpoilt * kOutputs + 1] = -INFINITY;
  const Values actual = results();
  EXPECT_TRUE(std::isnan(actual.at("y")[kSpoilt * kOutputs]));
  EXPECT_TRUE(std::isnan(actual.at("dx")[kSpoilt * kInputs]));
  EXPECT_TRUE(std::isnan(actual.at("dweight")[2 * kInputs]));
  EXPECT_TRUE(std::isnan(actual.at("dweight")[kInputs + 2]));
  for (int64_t row = 0; row < kRealRows; ++row) {
    if (row == kSpoilt) continue;
    expect_row(actual, "y", row);
    expect_row(actual, "dx", row);
  }
}

}  // namespace
}  // namespace strata::models
