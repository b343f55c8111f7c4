#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <deque>
#include <utility>

#include "core/conformance/checks.h"
#include "core/conformance/conformance.h"
#include "core/conformance/expert_checks.h"
#include "core/conformance/recurrent_checks.h"
#include "core/cpu/cpu_device.h"
#include "core/cpu/product_schedule.h"
#include "core/error.h"
#include "core/random.h"

namespace strata {
namespace {

using namespace conformance;

template <typename Details>
void add_case(std::vector<Case>& cases, const std::string& name, int64_t tokens,
              void (*check)(Trial&, const Details&), const Details& details) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    cases.push_back(
        {name + "_" + std::string(name_of(dtype)), conformance::Remedy::none, [=](Device& device) {
           Trial trial(device, {dtype, Layout::strided, tokens}, 1);
           check(trial, details);
         }});
  }
}

// The suite, and shapes that cross the edges of this back end's stages, strips, blocks and tasks all at once.
std::vector<Case> all_cases() {
  std::vector<Case> cases = kernel_cases(Depth::full);
  add_case(cases, "linear_blocks", 70, check_linear, {.in = 401, .out = 790, .bias = true, .residual = true});
  add_case(cases, "linear_deep", 41, check_linear, {.in = 1571, .out = 101, .bias = true, .residual = true});
  add_case(cases, "linear_tall", 1100, check_linear, {.in = 20, .out = 50, .bias = true, .residual = true});
  add_case(cases, "input_blocks", 70, check_linear_backward_input, {.in = 790, .out = 401});
  add_case(cases, "input_deep", 41, check_linear_backward_input, {.in = 101, .out = 1571});
  add_case(cases, "weights_deep", 1571, check_linear_backward_weights,
           {.in = 101, .out = 41, .accumulate = true});
  add_case(cases, "weights_blocks", 401, check_linear_backward_weights,
           {.in = 790, .out = 70, .bias = true, .accumulate = true});
  add_case(cases, "norm_tasks", 300, check_norm_backward,
           {.kind = ops::NormKind::layer, .width = 700, .bias = true});
  add_case(cases, "attention_whole_groups", 157, check_attention,
           {{6, 3, 16, 0, 0.25F}, {130, 7, 9, 11}, true});
  add_case(cases, "attention_blocks", 621, check_attention, {{2, 1, 40, 0, 0.2F}, {421, 200}, true});
  add_case(cases, "attention_window_blocks", 601, check_attention, {{1, 1, 24, 225, 0.2F}, {601}, true});
  add_case(cases, "attention_rising_peaks", 450, check_attention, {{1, 1, 40, 0, 0.2F}, {450}, true, 5});
  const ConvolutionCase across_tasks = {
      .channels = 530, .taps = 4, .lengths = {100, 1, 170, 30}, .silu = true, .bias = true};
  add_case(cases, "convolution_tasks", 301, check_convolution, across_tasks);
  add_case(cases, "convolution_backward_tasks", 301, check_convolution_backward, across_tasks);
  add_case(cases, "delta_saved_by_thread", 173, check_gated_delta_backward, {{4, 8, 8, 8}, {70, 103}});
  for (const bool backward : {false, true}) {
    const std::string direction = backward ? "_backward" : "";
    add_case(cases, "grouped_gathered_stages" + direction, 70, check_grouped_linear,
             {.rows = {2, {70, 3}, 5},
              .in = 790,
              .out = 101,
              .gathers = true,
              .bias = true,
              .accumulate = true,
              .scale = 0.3F,
              .backward = backward});
    add_case(cases, "grouped_weights_gathered_stages" + direction, 801, check_grouped_linear_backward_weights,
             {.rows = {2, {3, 801}, 5},
              .in = 101,
              .out = 41,
              .gathers = true,
              .bias = true,
              .backward = backward});
  }
  return cases;
}

void expect_conforms(const CpuOptions& options) {
  const auto device = open_cpu_device(options);
  for (const Case& test_case : all_cases()) EXPECT_EQ(run_case(*device, test_case), "") << test_case.name;
}

class EveryInstructionSet : public testing::TestWithParam<std::string> {
  void SetUp() override { select_cpu_instruction_set(GetParam()); }
  void TearDown() override { select_cpu_instruction_set(""); }
};

// Each case also runs twice, and must give the same bits.
TEST_P(EveryInstructionSet, Conforms) {
  EXPECT_EQ(open_cpu_device({.threads = 3})->info().description.find("CPU, 3 threads, " + GetParam()), 0);
  expect_conforms({.threads = 3, .bf16_products = cpu::Bf16Products::widened});
}

INSTANTIATE_TEST_SUITE_P(Cpu, EveryInstructionSet, testing::ValuesIn(cpu_instruction_sets()));

TEST(CpuKernels, ConformOnOneThread) {
  expect_conforms({.threads = 1});
}

TEST(CpuKernels, ConformWithPairedProducts) {
  if (!open_cpu_device({})->info().has_bf16) GTEST_SKIP() << "This processor has no AVX-512 BF16.";
  expect_conforms({.threads = 3, .bf16_products = cpu::Bf16Products::paired});
}

TEST(CpuKernels, ConformWithAmx) {
  if (cpu::best_bf16_products() != cpu::Bf16Products::amx) GTEST_SKIP() << "This processor has no AMX.";
  expect_conforms({.threads = 3, .bf16_products = cpu::Bf16Products::amx});
}

Tensor view(std::vector<float>& values, int64_t rows) {
  return Tensor::matrix(reinterpret_cast<std::byte*>(values.data()), DType::f32, rows,
                        std::ssize(values) / rows);
}

void run(int threads, std::initializer_list<Op> ops) {
  const auto device = open_cpu_device({.threads = threads});
  const auto stream = device->create_stream(StreamKind::compute);
  for (const Op& op : ops) {
    const auto scratch = device->allocate(Tier::device, device->scratch_bytes(op));
    stream->set_scratch(scratch->bytes());
    stream->launch(op);
    stream->synchronize();
  }
}

struct OwnedMatrix {
  std::vector<std::byte> bytes;
  Tensor tensor;

  OwnedMatrix(DType dtype, int64_t rows, int64_t columns, uint64_t seed)
      : bytes(rows * columns * size_of(dtype)), tensor(Tensor::matrix(bytes.data(), dtype, rows, columns)) {
    std::vector<float> values(rows * columns);
    for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(random_uniform(seed, i) - 0.5);
    encode_floats(values.data(), dtype, std::ssize(values), bytes.data());
  }
};

// With more threads than cores some fall behind, and others take their rows. The sums take several stages,
// and one thread has more of them than its scratch holds.
TEST(CpuKernels, ProductsGiveTheSameBitsOnAnyThreads) {
  constexpr int64_t kRows = 4500, kDepth = 1600, kColumns = 200;
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const OwnedMatrix x(dtype, kRows, kDepth, 1), weight(dtype, kColumns, kDepth, 2);
    const auto product = [&](int threads) {
      const OwnedMatrix y(dtype, kRows, kColumns, threads);
      run(threads, {ops::Linear{.x = x.tensor, .weight = weight.tensor, .y = y.tensor}});
      return y.bytes;
    };
    const std::vector<std::byte> expected = product(1);
    for (const int threads : {2, 3, 4, 5, 7, 16}) {
      EXPECT_TRUE(product(threads) == expected) << name_of(dtype) << " on " << threads << " threads";
    }
  }
}

// The more threads there are, the more parts an expert is cut into.
TEST(CpuKernels, GroupedProductsGiveTheSameBitsOnAnyThreads) {
  constexpr int64_t kTokens = 1100, kIn = 800, kOut = 200;
  std::vector<int32_t> offsets = {0, 40, 40, 40 + kTokens, 43 + kTokens}, routes(offsets.back());
  for (size_t row = 0; row < routes.size(); ++row)
    routes[row] = static_cast<int32_t>(row * 7 % (2 * kTokens));
  const auto integers = [](std::vector<int32_t>& values) {
    return Tensor::vector(reinterpret_cast<std::byte*>(values.data()), DType::i32, std::ssize(values));
  };
  const ops::ExpertRows rows = {integers(offsets), integers(routes), 2, {0, offsets.back()}};
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const OwnedMatrix x(dtype, kTokens, kIn, 1), weight(dtype, rows.experts() * kOut, kIn, 2);
    const auto results = [&](int threads) {
      const OwnedMatrix y(dtype, rows.window.count, kOut, threads);
      const OwnedMatrix dweight(DType::f32, weight.tensor.rows, kIn, threads);
      run(threads,
          {ops::GroupedLinear{
               .rows = rows, .x = x.tensor, .gathers = true, .weight = weight.tensor, .y = y.tensor},
           ops::GroupedLinearBackwardWeights{
               .rows = rows, .dy = y.tensor, .x = x.tensor, .gathers_x = true, .dweight = dweight.tensor}});
      return std::pair(y.bytes, dweight.bytes);
    };
    const auto expected = results(1);
    for (const int threads : {2, 5, 16})
      EXPECT_TRUE(results(threads) == expected) << name_of(dtype) << " on " << threads << " threads";
  }
}

TEST(CpuKernels, SortRoutesRefusesAnExpertThatDoesNotExist) {
  std::array<int32_t, 6> cells = {};  // the expert, its place, two offsets, its route and its row
  const Tensor all = Tensor::vector(reinterpret_cast<std::byte*>(cells.data()), DType::i32, 6);
  const ops::SortRoutes op = {all.slice_columns(0, 1), all.slice_columns(1, 1), all.slice_columns(2, 2),
                              all.slice_columns(4, 1), all.slice_columns(5, 1)};
  EXPECT_NO_THROW(run(1, {op}));
  cells[0] = 1;
  EXPECT_THROW(run(1, {op}), Error);
}

// Many threads cut a head into columns, and save the chunks' states in other places.
TEST(CpuKernels, DeltaRuleGivesTheSameBitsOnAnyThreads) {
  constexpr int64_t kTokens = 150;
  std::array<int32_t, 3> starts = {0, 49, kTokens};
  const ops::Documents documents = {
      Tensor::vector(reinterpret_cast<std::byte*>(starts.data()), DType::i32, 3), starts.data(), 101};
  const ops::DeltaShape shape = {1, 2, 24, 104};
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const auto split = [](const Tensor& all) {  // q, k, v, a, b, and y or its gradient
      return std::array{all.slice_columns(0, 24),  all.slice_columns(24, 24), all.slice_columns(48, 208),
                        all.slice_columns(256, 2), all.slice_columns(258, 2), all.slice_columns(260, 208)};
    };
    const OwnedMatrix inputs(dtype, kTokens, 468, 0), rates(dtype, 1, 2, 1);
    const auto results = [&](int threads) {
      const OwnedMatrix outputs(dtype, kTokens, 468, threads);
      const std::array x = split(inputs.tensor), out = split(outputs.tensor);
      const ops::DeltaInputs in = {x[0], x[1], x[2], x[3], x[4], rates.tensor, rates.tensor};
      run(threads,
          {ops::GatedDelta{shape, documents, in, out[5]},
           ops::GatedDeltaBackward{shape, documents, in, x[5], out[0], out[1], out[2], out[3], out[4]}});
      return outputs.bytes;
    };
    const std::vector<std::byte> expected = results(1);
    for (const int threads : {2, 8, 16})
      EXPECT_TRUE(results(threads) == expected) << name_of(dtype) << " on " << threads << " threads";
  }
}

// The planner asks with few documents and no memory, and the answer must hold for any batch of as many
// tokens.
TEST(CpuKernels, DeltaRuleScratchIsLinearInTokensWhateverTheDocuments) {
  const auto device = open_cpu_device({.threads = 4});
  const auto bytes = [&](int64_t tokens, int64_t documents) {
    ops::GatedDeltaBackward op = {.shape = {16, 32, 128, 128}};
    op.documents = {Tensor::vector(nullptr, DType::i32, documents + 1), nullptr, tokens};
    op.in.v = Tensor::matrix(nullptr, DType::bf16, tokens, 4096);
    return device->scratch_bytes(op);
  };
  EXPECT_EQ(bytes(4096, 1), bytes(4096, 4096));
  EXPECT_LE(bytes(65536, 1), 16 * bytes(4096, 1));
}

TEST(CpuKernels, AdamWKeepsDenormalsAfterAKernelThatFlushesThem) {
  std::vector<float> gradient = {0x1p-70F}, master = {1}, m = {0}, v = {0}, y = {0};
  const ops::AdamWCoefficients coefficients = {.one_minus_beta2 = 0.5F, .epsilon = 1};
  run(1, {ops::Activation{.x = view(master, 1), .y = view(y, 1)},
          ops::AdamW{coefficients, 0, 0, 0, view(gradient, 1), view(master, 1), view(m, 1), view(v, 1)}});
  EXPECT_EQ(v[0], 0x1p-141F);
}

// Threads take turns at random. Each holds two strips, as the product does, and steals when it has none.
// Within a stage it writes a strip only along with the next, as AMX does.
TEST(StripQueue, EachRowGetsEachStageOnceAndInOrder) {
  struct Thread {
    cpu::StripQueue queue;
    std::deque<cpu::Strip> held;
    cpu::Strip unwritten;
  };
  int64_t thefts = 0;
  for (uint64_t seed = 0; seed < 200; ++seed) {
    const auto rows = static_cast<int64_t>(1 + random_bits(seed, 0) % 1500);
    const auto stages = static_cast<int64_t>(1 + random_bits(seed, 1) % 5);
    std::vector<int64_t> stages_done(rows);
    Thread threads[3];
    const auto take_strips = [](Thread& thread) {
      for (std::optional<cpu::Strip> strip; thread.held.size() < 2 && (strip = thread.queue.next());)
        thread.held.push_back(*strip);
    };
    const auto write = [&](const cpu::Strip& strip) {
      for (int64_t row = strip.top; row < strip.top + strip.rows; ++row)
        ASSERT_EQ(stages_done.at(row)++, strip.stage);
    };
    threads[0].queue.assign({.rows = rows}, stages);
    take_strips(threads[0]);

    for (uint64_t turn = 1; !threads[0].held.empty() || !threads[1].held.empty() || !threads[2].held.empty();
         ++turn) {
      Thread& thread = threads[random_bits(seed, 2 * turn) % 3];
      if (!thread.held.empty()) {
        const cpu::Strip strip = thread.held.front();
        thread.held.pop_front();
        write(std::exchange(thread.unwritten, strip));
        if (thread.held.empty() || thread.held.front().stage != strip.stage)
          write(std::exchange(thread.unwritten, {}));
        ASSERT_FALSE(HasFailure()) << "seed " << seed;
      } else if (const auto stolen = threads[random_bits(seed, 2 * turn + 1) % 3].queue.steal()) {
        thread.queue.assign(*stolen, stages);
        ++thefts;
      }
      take_strips(thread);
    }
    EXPECT_EQ(stages_done, std::vector<int64_t>(rows, stages)) << "seed " << seed;
  }
  EXPECT_GT(thefts, 200);
}

TEST(ProductTasks, KeepEveryThreadBusy) {
  for (const int64_t threads : {1, 2, 3, 8, 64}) {
    for (const cpu::Extent result : {cpu::Extent{2048, 768}, {1024, 50304}, {576, 1536}}) {
      const cpu::Extent size =
          cpu::choose_task_size(result, {cpu::kStripRows, 48}, {result.rows, 400}, threads);
      const int64_t tasks = divide_up(result.rows, size.rows) * divide_up(result.columns, size.columns);
      const int64_t capacity = round_up(tasks, threads) * size.rows * size.columns;
      EXPECT_LE(size.columns, 400);
      EXPECT_GE(10 * result.rows * result.columns, 9 * capacity) << threads << " threads, " << result.columns;
    }
  }
}

}  // namespace
}  // namespace strata
