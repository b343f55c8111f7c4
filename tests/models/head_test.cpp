// The head on batches in which only some tokens have targets, against plain loops in double precision.

#include <cmath>
#include <numeric>
#include <set>

#include "core/cpu/kernels.h"
#include "core/random.h"
#include "models/batch_layout.h"
#include "models/build_model.h"
#include "models/dry_run.h"
#include "tests/support.h"

namespace strata::head_test {
namespace {

constexpr int64_t kTokens = 1024, kWidth = 16, kClasses = 50, kTableRows = 128;
constexpr int64_t kGranule = kTokens / 32;
constexpr BatchShape kShape = {.tokens = kTokens, .sequence_length = kTokens, .logit_tokens = 96};

// Runs each op at once.
struct WeighingStream : Stream {
  void launch(const Op& op) override {
    flops += work_of(op).flops;
    ++launches;
    if (const auto* product = std::get_if<ops::Linear>(&op)) row_counts.insert(product->x.rows);
    scratch.resize(std::max(std::ssize(scratch), cpu::Kernels::scratch_bytes(op, 1)));
    kernels.run(op, scratch);
  }
  void set_scratch(std::span<std::byte> /*scratch*/) override {}
  void copy(const std::byte* from, std::byte* to, int64_t bytes) override { std::copy_n(from, bytes, to); }
  void record(Event& /*event*/) override {}
  void wait(const Event& /*event*/) override {}
  void synchronize() override {}

  cpu::Kernels kernels{1, cpu::Bf16Products::widened};
  std::vector<std::byte> scratch;
  double flops = 0;
  int64_t launches = 0;
  std::set<int64_t> row_counts;
};

std::vector<float> drawn(int64_t count, std::string_view name) {
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i)
    values[i] = static_cast<float>(2 * random_uniform(random_key(0, name), i) - 1);
  return values;
}

Tensor matrix_of(std::vector<float>& values, int64_t rows = 1) {
  return Tensor::matrix(reinterpret_cast<std::byte*>(values.data()), DType::f32, rows,
                        std::ssize(values) / rows);
}

// This many of the tokens have a target, scattered over them all.
Sequence sequence_with(int64_t targets, int64_t tokens = kTokens) {
  Sequence sequence = {
      std::vector<int32_t>(tokens), std::vector(tokens, kNoTarget), {static_cast<int32_t>(tokens)}};
  for (int64_t i = 0; i < targets; ++i)
    sequence.targets[i * 389 % tokens] = static_cast<int32_t>(i * 7 % kClasses);
  return sequence;
}

template <typename Number>
struct Results {
  double loss = 0;
  std::vector<Number> d_input, d_table, d_norm;
};

class SparseTargets : public testing::Test {
 protected:
  static Model make_model() {
    Reporter quiet;
    return build_model(
        Json::parse(R"({"model_type": "llama", "vocab_size": 50, "hidden_size": 16, "rms_norm_eps": 1e-6,
        "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2})",
                    "config"),
        "config", ConfigOrigin::file, quiet);
  }

  // All that the head writes starts as NaN.
  Results<float> score(const Sequence& sequence, bool trains = true) {
    const BatchLayout layout(kShape);
    std::vector<std::byte> batch(layout.bytes(), std::byte{0x7f});
    const BatchLayout::Counts counts = layout.write({&sequence, 1}, weights, batch.data());
    const UnitCost cost = model.units.back()->cost(kShape);
    std::vector<float> workspace(cost.workspace_bytes / sizeof(float), NAN);
    Results<float> results = {NAN, std::vector(input.size(), NAN), std::vector(table.size(), NAN),
                              std::vector(norm.size(), NAN)};
    const BoundGroup groups[] = {
        {&model.groups[cost.groups[0]], matrix_of(table), matrix_of(results.d_table)},
        {&model.groups[cost.groups[1]], matrix_of(norm), matrix_of(results.d_norm)}};
    stream.flops = 0;
    stream.launches = 0;
    model.units.back()->forward(
        {.stream = &stream,
         .shape = kShape,
         .batch = layout.view(counts, batch.data(), batch.data()),
         .groups = groups,
         .regions = {nullptr, nullptr, nullptr, matrix_of(workspace).data},
         .input = matrix_of(input, kTokens).slice_rows(0, counts.tokens),
         .d_input = trains ? matrix_of(results.d_input, kTokens).slice_rows(0, counts.tokens) : Tensor(),
         .loss = Tensor::vector(reinterpret_cast<std::byte*>(&results.loss), DType::f64, 1)});
    return results;
  }

  Results<double> expected_of(const Sequence& sequence) const {
    Results<double> results = {0, std::vector(input.size(), 0.0), std::vector(table.size(), 0.0),
                               std::vector(norm.size(), 0.0)};
    for (int64_t token = 0; token < kTokens; ++token) {
      const int32_t target = sequence.targets[token];
      if (target == kNoTarget) continue;
      const float* x = &input[token * kWidth];
      const double inverse = 1 / std::sqrt(std::inner_product(x, x + kWidth, x, 0.0) / kWidth + 1e-6);
      std::vector<double> powers(kClasses), d_normed(kWidth);
      for (int64_t c = 0; c < kClasses; ++c) {
        for (int64_t i = 0; i < kWidth; ++i) powers[c] += x[i] * inverse * norm[i] * table[c * kWidth + i];
        powers[c] = std::exp(powers[c]);
      }
      const double total = std::accumulate(powers.begin(), powers.end(), 0.0);
      results.loss -= std::log(powers[target] / total);
      for (int64_t c = 0; c < kClasses; ++c) {
        const double d_logit = weights[token] * (powers[c] / total - (c == target ? 1 : 0));
        for (int64_t i = 0; i < kWidth; ++i) {
          results.d_table[c * kWidth + i] += d_logit * x[i] * inverse * norm[i];
          d_normed[i] += d_logit * table[c * kWidth + i];
        }
      }
      double along = 0;
      for (int64_t i = 0; i < kWidth; ++i) along += d_normed[i] * norm[i] * x[i] * inverse / kWidth;
      for (int64_t i = 0; i < kWidth; ++i) {
        results.d_norm[i] += d_normed[i] * x[i] * inverse;
        results.d_input[token * kWidth + i] = inverse * (d_normed[i] * norm[i] - along * x[i] * inverse);
      }
    }
    return results;
  }

  Model model = make_model();
  std::vector<float> input = drawn(kTokens * kWidth, "input"), table = drawn(kTableRows * kWidth, "table"),
                     norm = drawn(kWidth, "norm"), weights = drawn(kTokens, "weights");
  WeighingStream stream;
};

TEST_F(SparseTargets, GiveTheLossAndGradientsOfTheirTokens) {
  for (const int64_t targets : {0, 1, 96, 300, 960, 1000, 1024}) {
    SCOPED_TRACE(targets);
    const Sequence sequence = sequence_with(targets);
    const Results<double> expected = expected_of(sequence);
    const Results<float> actual = score(sequence);
    EXPECT_NEAR(actual.loss, expected.loss, 1e-6 * expected.loss);
    EXPECT_EQ(score(sequence, /*trains=*/false).loss, actual.loss);
    for (const auto& [got, wanted] : {std::pair(&actual.d_input, &expected.d_input),
                                      {&actual.d_table, &expected.d_table},
                                      {&actual.d_norm, &expected.d_norm}}) {
      const double largest =
          std::abs(std::ranges::max(*wanted, {}, [](double value) { return std::abs(value); }));
      for (size_t i = 0; i < wanted->size(); ++i) ASSERT_NEAR((*got)[i], (*wanted)[i], 1e-5 * largest) << i;
    }
  }
}

TEST_F(SparseTargets, TakeProductsInProportion) {
  for (const auto& [targets, rows] :
       {std::pair<int64_t, int64_t>(0, kTokenMultiple), {1, kGranule}, {100, 128}, {512, 512}, {960, 960}}) {
    for (const bool trains : {false, true}) {
      score(sequence_with(targets), trains);
      EXPECT_EQ(stream.flops, (trains ? 3 : 1) * 2 * rows * kWidth * kTableRows) << targets;
    }
  }
}

TEST_F(SparseTargets, CostNoLaunchWhereNearlyEveryTokenHasOne) {
  for (const int64_t targets : {961, 1024}) {
    score(sequence_with(targets));
    // The norm both ways and the sum, and for each chunk three products and the cross-entropy.
    EXPECT_EQ(stream.launches, 3 + 4 * divide_up(kTokens, kShape.logit_tokens)) << targets;
  }
}

TEST_F(SparseTargets, BringNoShapeOfProductThatShortBatchesDoNot) {
  for (int64_t tokens = 0; tokens <= kTokens; tokens += kGranule) {
    Sequence full = sequence_with(0, tokens);
    std::ranges::fill(full.targets, 0);
    score(full, /*trains=*/false);
  }
  const std::set<int64_t> known = stream.row_counts;
  for (int64_t targets = 0; targets <= kTokens; targets += 13)
    score(sequence_with(targets), /*trains=*/false);
  EXPECT_EQ(stream.row_counts, known);
}

}  // namespace
}  // namespace strata::head_test
