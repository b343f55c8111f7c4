// Pins the launches that adapters add to a block, forward and backward. After changing one, renew the table
// in docs/lora.md.

#include "core/cuda/plugin_loader.h"
#include "models/build_model.h"
#include "tests/core/cuda/unit_traffic.h"
#include "tests/emulator/emulator.h"
#include "tests/support.h"

namespace strata {
namespace {

Model model_of_one_block(std::string_view type) {
  const std::string config = fmt::format(R"({{"model_type": "{}", "num_hidden_layers": 1, "hidden_size": 64,
      "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 128}})",
                                         type);
  Reporter quiet;
  return build_model(Json::parse(config, "config"), "config", ConfigOrigin::file, quiet);
}

int64_t block_launches(const Model& model, DType dtype) {
  const StepTraffic step =
      count_step(model, {.tokens = 64, .sequence_length = 32, .logit_tokens = 64, .dtype = dtype});
  int64_t launches = 0;
  for (const PassTraffic& pass : {step.block_forward, step.block_backward}) {
    for (const KernelTraffic& row : pass) launches += row.launches;
  }
  return launches;
}

// With every linear module adapted, over the same block frozen.
int64_t added_launches(std::string_view type, int64_t rank, DType dtype = DType::bf16) {
  const Model model = model_of_one_block(type);
  return block_launches(tune_model(model, {.lora = Lora{.rank = rank, .alpha = 32}}), dtype) -
         block_launches(tune_model(model, {.freeze = {"model.layers.0", "transformer.h.0"}}), dtype);
}

// Each of the four layers takes one launch in each direction, and the two with a residual one to add it.
constexpr int64_t kFusedProducts = 4 * 2 + 2;

TEST(LoraLaunches, AreOneForEachLayerAndDirectionBesideTheGradients) {
  for (const int64_t rank : {8, 16}) {
    EXPECT_EQ(added_launches("qwen2", rank), kFusedProducts + 4 + 7);  // the gradients of the A and of the B
    EXPECT_EQ(added_launches("gpt2", rank), kFusedProducts + 4 + 4);
  }
}

// Recomputation leaves out the last layer's second product. cuBLAS would sum the first in another order.
TEST(LoraLaunches, AShrinkAloneTakesTheKernelOfThePair) {
  emulator::reset({.count_traffic = true});
  const std::unique_ptr<Device> device = open_cuda_device({.emulated = true});
  const std::unique_ptr<Arena> arena = device->allocate(Tier::device, 4 * kMiB);
  const std::unique_ptr<Stream> stream = device->create_stream(StreamKind::compute);
  const auto matrix = [&](int number, int64_t rows, int64_t columns) {
    return Tensor::matrix(arena->bytes().data() + number * kMiB / 2, DType::bf16, rows, columns);
  };
  const auto only = [](ConstTensor weight) { return ops::LoraMatrices{{{{weight, {0, 64}, {0, 16}}}}, 1}; };
  const ops::LoraShrink shrink = {matrix(0, 32, 64), only(matrix(1, 16, 64)), 2, matrix(2, 32, 16)};
  emulator::take_traffic();  // of making the stream
  stream->launch_pair(shrink, ops::LoraExpand{shrink.narrow, only(matrix(3, 64, 16)), matrix(4, 32, 64)});
  stream->launch(shrink);
  stream->synchronize();
  const std::vector<emulator::Traffic> launches = emulator::take_traffic();
  ASSERT_EQ(launches.size(), 2);
  EXPECT_EQ(launches[1].name, launches[0].name);
}

TEST(LoraLaunches, GrowWhereCublasTakesTheProducts) {
  // Two layers' stacked A are too high, in either direction.
  EXPECT_EQ(added_launches("qwen2", 32), kFusedProducts + 2 * 2 + 4 + 7);
  // Three for each matrix, four copies and two residuals.
  EXPECT_EQ(added_launches("qwen2", 64), 3 * (4 + 7) + 4 + 2);
  EXPECT_EQ(added_launches("qwen2", 16, DType::f32), 3 * (4 + 7) + 4 + 2);
}

}  // namespace
}  // namespace strata
