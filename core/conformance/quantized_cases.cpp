// Each case runs a product twice: with a quantized weight, and with what decode_row makes of it. The results
// must have the same bits. Other cases hold the plain products to their references.

#include "core/conformance/quantized_cases.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <numeric>

#include "core/conformance/trial.h"
#include "core/error.h"
#include "core/random.h"

namespace strata::conformance {
namespace {

// What is launched together with the product.
enum class Companion : uint8_t { none, activation, adapters };

struct QuantizedCase {
  Quantization format = Quantization::nf4;
  DType decoded_as = DType::f32;
  std::vector<int64_t> rows;  // of each part
  int64_t columns = 0;
  int64_t run = block_of(format);
  int64_t tokens = 5;
  std::vector<int32_t> counts;  // of each expert's rows; none for a dense product
  int exponent = 0;             // the largest weights are about 2 to this power
  int zero_record = -1;         // all of whose bytes are zero
  int64_t padding = 0;          // rows at the end of each part that lie past their matrix's end
  Companion companion = Companion::none;
  bool backward = false;
};

// Random records, and the matrix that they stand for.
class RandomWeight {
 public:
  RandomWeight(const QuantizedCase& c, uint64_t seed) : c_(c), seed_(seed) {
    for (const int64_t rows : c.rows) {
      const int64_t end = kOrigin + std::max<int64_t>(rows - c.padding, 1) * stride();
      parts.push_back({c.format, rows, c.columns, c.run,
                       c.format == Quantization::nf4 ? divide_up(end, kNestedWeights) : 0});
    }
    for (size_t record = 0; record < std::max<size_t>(c.counts.size(), 1) * parts.size(); ++record) {
      const RecordLayout& layout = parts[record % parts.size()];
      bytes.resize(bytes.size() + layout.bytes());
      std::byte* start = bytes.data() + bytes.size() - layout.bytes();
      if (static_cast<int>(record) != c.zero_record) fill(layout, start);
      for (int64_t row = 0; row < layout.rows; ++row) {
        values.resize(values.size() + c.columns);
        decode_row(layout, start, row, 0, std::span(values).last(c.columns));
      }
    }
  }

  std::vector<RecordLayout> parts;
  std::vector<std::byte> bytes;
  std::vector<float> values;

 private:
  // Each record is cut from a wider matrix, so that the nested scale changes within its first row and others.
  static constexpr int64_t kOrigin = kNestedWeights - 64;
  int64_t stride() const { return round_up(c_.columns, 64) + 2048; }

  uint64_t bits() { return random_bits(seed_, draws_++); }
  float fraction() { return static_cast<float>(random_uniform(seed_, draws_++)); }

  void fill(const RecordLayout& layout, std::byte* record) {
    const auto put = [&](int64_t at, auto value) { std::memcpy(record + at, &value, sizeof value); };
    const float largest = std::ldexp(1.0F, c_.exponent);
    put(0, RecordHeader{kOrigin, stride(), largest * fraction(), c_.decoded_as});
    for (int64_t at = layout.map_offset(); at < layout.nested_offset(); at += 4) put(at, 2 * fraction() - 1);
    for (int64_t i = 0; i < layout.nested_scales; ++i)
      put(layout.nested_offset() + 4 * i, largest * fraction());

    const bool is_fp8 = c_.format == Quantization::fp8;
    for (int64_t i = 0; i < layout.rows * layout.scales_in_row(); ++i) {
      const int64_t at = layout.scales_offset() + i * layout.scale_bytes();
      if (c_.format == Quantization::nf4) {
        put(at, static_cast<uint8_t>(bits()));
      } else if (c_.format == Quantization::mxfp4) {
        put(at, static_cast<uint8_t>(std::max(125 + c_.exponent - static_cast<int>(bits() % 4), 0)));
      } else {
        // With few digits, many weights lie halfway between two of a narrower type.
        const float digits = i % 2 == 0 ? fraction() : std::round(512 * fraction()) / 512;
        put(at, largest * digits / (is_fp8 ? 512.0F : 1.0F));
      }
    }
    for (int64_t i = 0; i < layout.rows * layout.code_bytes_in_row(); ++i) {
      const auto code = static_cast<uint8_t>(bits());
      put(layout.codes_offset() + i, static_cast<uint8_t>(is_fp8 && code % 128 == 127 ? code - 127 : code));
    }
  }

  const QuantizedCase& c_;
  uint64_t seed_, draws_ = 0;
};

// An output of the plain ops, and its twin of the quantized ones. Both start with the same numbers.
using Twins = std::array<Operand, 2>;

Twins twin_outputs(Trial& trial, const std::string& name, DType dtype, int64_t rows, int64_t columns) {
  const Fill fill = [](int64_t index, double) { return static_cast<double>(index % 7) / 8; };
  const Twins twins = {trial.matrix("plain " + name, dtype, rows, columns, fill),
                       trial.matrix(name, dtype, rows, columns, fill)};
  const auto plain = std::make_shared<Matrix>();
  trial.expect_that(twins[0], [=](const Matrix& values) { *plain = values; });
  trial.expect_that(twins[1], [=](const Matrix& values) {
    for (int64_t i = 0; i < std::ssize(values.cells); ++i) {
      const double actual = values.cells[i], expected = plain->cells[i];
      if (std::isfinite(actual) && std::bit_cast<uint64_t>(actual) == std::bit_cast<uint64_t>(expected))
        continue;
      throw Error("{}[{}, {}] is {:.9g}, but {:.9g} with the decoded weight.", name, i / columns, i % columns,
                  actual, expected);
    }
  });
  return twins;
}

// The operands of a case. Each function gives the ops of one side: 0 is the plain one.
class TwinProducts {
 public:
  TwinProducts(Trial& trial, const QuantizedCase& c, uint64_t seed) : c_(c), weight_(c, seed) {
    const DType dtype = trial.setting().dtype;
    const int64_t height = std::reduce(c.rows.begin(), c.rows.end()), out = c.backward ? c.columns : height;
    records_ = trial.contiguous_matrix("records", DType::i32, 1, std::ssize(weight_.bytes) / 4,
                                       [&](int64_t index, double) {
                                         int32_t word = 0;
                                         std::memcpy(&word, &weight_.bytes[4 * index], sizeof word);
                                         return word;
                                       });
    decoded_ = trial.contiguous_matrix("decoded", dtype, std::ssize(weight_.values) / c.columns, c.columns,
                                       [&](int64_t index, double) { return weight_.values[index]; });
    x_ = trial.per_token("x", c.backward ? height : c.columns, uniform(std::ldexp(1, -c.exponent)));

    // The window leaves out the first row, so an expert that has only that one has none.
    std::vector<int32_t> starts(c.counts.size() + 1);
    std::partial_sum(c.counts.begin(), c.counts.end(), starts.begin() + 1);
    const int64_t rows = c.counts.empty() ? c.tokens : starts.back() + 1;
    if (!c.counts.empty()) {
      offsets_ = trial.matrix("offsets", DType::i32, 1, std::ssize(starts),
                              [&](int64_t index, double) { return starts[index]; });
      routes_ = trial.matrix("routes", DType::i32, 1, rows,
                             [&](int64_t index, double) { return static_cast<double>(index); });
      window_ = {1, rows};
      STRATA_CHECK(rows <= c.tokens);
    }

    y_ = twin_outputs(trial, "y", dtype, rows, out);
    if (c.companion == Companion::none) return;
    activated_ = twin_outputs(trial, "activated", dtype, rows, c.backward ? 2 * out : out / 2);
    if (c.backward) raised_ = trial.matrix("raised", dtype, rows, 2 * out, uniform());
    if (c.backward && !c.counts.empty()) {
      route_weights_ = trial.per_token("weights", DType::f32, 1, uniform(), Layout::dense);
      d_weights_ = twin_outputs(trial, "d_weights", DType::f32, c.tokens, 1);
    }
    if (c.companion != Companion::adapters) return;
    narrow_ = trial.per_token("narrow", 2 * kRank, uniform());
    adapter_ =
        trial.matrix("adapter", dtype, c.backward ? kRank : out / 2, c.backward ? out : kRank, uniform());
  }

  void add_ops(int side, std::vector<Op>& all) const {
    ConstTensor weight = decoded_;
    QuantizedWeight quantized;
    if (side == 1) {
      weight.data = nullptr;
      quantized = {ConstTensor(records_).data, weight_.parts};
    }
    const Operand& y = y_[side];
    const bool adds = c_.companion == Companion::none;
    if (!c_.counts.empty()) {
      all.emplace_back(ops::GroupedLinear{.rows = expert_rows(),
                                          .x = x_,
                                          .gathers = true,
                                          .weight = weight,
                                          .backward = c_.backward,
                                          .y = y,
                                          .accumulate = adds,
                                          .quantized = quantized});
    } else if (c_.backward) {
      all.emplace_back(ops::LinearBackwardInput{
          .dy = x_, .weight = weight, .dx = y, .accumulate = adds, .quantized = quantized});
    } else {
      all.emplace_back(ops::Linear{
          .x = x_, .weight = weight, .residual = adds ? y : Operand{}, .y = y, .quantized = quantized});
    }
    if (c_.companion == Companion::adapters) all.emplace_back(adapters(y));
    if (c_.companion != Companion::none) all.push_back(activation(side));
  }

 private:
  static constexpr int64_t kRank = 8;

  ops::ExpertRows expert_rows() const { return {offsets_, routes_, 1, window_, window_.count}; }

  ops::LoraExpand adapters(const Operand& y) const {
    ops::LoraMatrices matrices = {.count = c_.backward ? 1 : 2, .backward = c_.backward};
    for (int i = 0; i < matrices.count; ++i)
      matrices.places[i] = {adapter_, part_of(y.columns, matrices.count, i), {i * kRank, kRank}};
    return {narrow_, matrices, y};
  }

  Op activation(int side) const {
    const Operand &y = y_[side], &result = activated_[side];
    if (c_.counts.empty()) {
      if (c_.backward) return ops::ActivationBackward{ops::ActivationKind::silu, raised_, y, result};
      return ops::Activation{ops::ActivationKind::silu, y, result};
    }
    if (!c_.backward) return ops::ExpertActivation{expert_rows(), {}, y, result};
    return ops::ExpertActivationBackward{expert_rows(),  {},     raised_, y,
                                         route_weights_, result, y,       d_weights_[side]};
  }

  const QuantizedCase& c_;
  RandomWeight weight_;
  Range window_;
  Operand records_, decoded_, x_, offsets_, routes_, raised_, route_weights_, narrow_, adapter_;
  Twins y_, activated_, d_weights_;
};

struct QuantizedTable {
  // In both directions and working dtypes.
  void add(std::string_view label, QuantizedCase c) {
    for (const bool backward : {false, true}) {
      c.backward = backward;
      for (const DType dtype : {DType::f32, DType::bf16}) add_one(label, dtype, c);
    }
  }

  void add_one(std::string_view label, DType dtype, const QuantizedCase& c) {
    const bool is_grouped = !c.counts.empty();
    std::string name = fmt::format("{}linear{}_quantized_{}_{}", is_grouped ? "grouped_" : "",
                                   c.backward ? "_backward" : "", label, name_of(dtype));
    const auto check = [=, seed = random_key(0, name)](Device& device) {
      Trial trial(device, {dtype, Layout::strided, c.tokens}, seed);
      const TwinProducts products(trial, c, seed);
      const auto make_ops = [&] {
        std::vector<Op> all;
        for (const int side : {0, 1}) products.add_ops(side, all);
        return all;
      };
      trial.run(make_ops, false,
                c.companion == Companion::none         ? 1
                : c.companion == Companion::activation ? 2
                                                       : 3);
    };
    const bool may_fuse = dtype == DType::bf16 && (is_grouped || c.companion != Companion::none);
    cases.push_back({std::move(name),
                     may_fuse ? Remedy::unfused_products : Remedy::none,
                     check,
                     {Feature::quantized_weights}});
    if (is_grouped) cases.back().features.insert(Feature::experts);
  }

  std::vector<Case> cases;
};

constexpr std::array<std::pair<Quantization, std::string_view>, 4> kQuantizations = {
    {{Quantization::nf4, "nf4"},
     {Quantization::nf4_single, "nf4_single"},
     {Quantization::mxfp4, "mxfp4"},
     {Quantization::fp8, "fp8"}}};

void add_quick_quantized(QuantizedTable& t) {
  for (const auto& [format, name] : kQuantizations) {
    t.add_one(name, DType::bf16, {format, DType::bf16, {8, 16}, 256});
    t.add_one(fmt::format("{}_odd", name), DType::f32,
              {.format = format,
               .decoded_as = DType::f16,
               .rows = {3, 4},
               .columns = 67,
               .run = 2,
               .backward = true});
  }
  t.add_one("nf4", DType::bf16, {.rows = {8, 8}, .columns = 64, .tokens = 9, .counts = {3, 0, 4}});
}

void add_formats_quantized(QuantizedTable& t) {
  for (const auto& [format, name] : kQuantizations) {
    const auto add = [&, name = name](std::string_view label, const QuantizedCase& c) {
      t.add(fmt::format("{}_{}", name, label), c);
    };
    for (const DType decoded_as : {DType::f32, DType::bf16, DType::f16})
      add(fmt::format("as_{}", name_of(decoded_as)), {format, decoded_as, {8, 0, 19, 5}, 288});
    add("short_runs", {.format = format, .rows = {17}, .columns = 112, .run = 16});
    add("ragged", {.format = format, .decoded_as = DType::bf16, .rows = {0, 5, 18, 0}, .columns = 131});
    add("denormal_fp16",
        {.format = format, .decoded_as = DType::f16, .rows = {8}, .columns = 128, .exponent = -13});
    add("denormal_scales", {.format = format, .rows = {8}, .columns = 128, .exponent = -123});
    add("zero_record", {.format = format, .rows = {8, 8, 8}, .columns = 128, .zero_record = 1});
    add("experts",
        {.format = format, .rows = {8, 16}, .columns = 160, .tokens = 12, .counts = {1, 4, 0, 5, 0}});
  }
}

void add_shapes_quantized(QuantizedTable& t) {
  using enum Companion;
  t.add("many_parts", {.rows = {1, 2, 3, 0, 4, 5, 6, 7, 8, 9, 3}, .columns = 64});
  t.add("run_of_one", {.rows = {9}, .columns = 77, .run = 1});
  t.add("run_of_24", {.rows = {9}, .columns = 120, .run = 24});
  t.add("padding", {.rows = {24, 32}, .columns = 128, .padding = 20});
  // On a CPU, these take several tasks and stages, which start within a run.
  t.add("wide", {.rows = {11, 13}, .columns = 1696, .tokens = 3});
  t.add("tall", {.rows = {500, 7, 333}, .columns = 32, .run = 32, .tokens = 3});
  t.add("wide_experts", {.rows = {8}, .columns = 1696, .tokens = 6, .counts = {0, 3, 2}});
  t.add("tall_experts", {.rows = {400, 400}, .columns = 16, .run = 16, .tokens = 6, .counts = {3, 2}});
  t.add("odd_experts", {.rows = {7}, .columns = 21, .run = 1, .tokens = 9, .counts = {0, 5, 0, 3}});
  t.add("empty_window", {.rows = {8}, .columns = 64, .counts = {1, 0}});
  t.add("activated", {.rows = {16, 16}, .columns = 64, .companion = activation});
  t.add("adapted", {.rows = {16, 16}, .columns = 64, .companion = adapters});
  t.add("activated_experts",
        {.rows = {16, 16}, .columns = 128, .tokens = 9, .counts = {4, 0, 3}, .companion = activation});
}

}  // namespace

std::vector<Case> quantized_cases(Depth depth) {
  QuantizedTable table;
  if (depth == Depth::large) {
    table.add("real_size", {.rows = {4096, 1024, 1024}, .columns = 4096, .tokens = 64});
    table.add("real_size", {.rows = {768, 768}, .columns = 2048, .tokens = 700, .counts = {300, 0, 1, 257}});
    return table.cases;
  }
  add_quick_quantized(table);
  if (depth == Depth::full) {
    add_formats_quantized(table);
    add_shapes_quantized(table);
  }
  return table.cases;
}

}  // namespace strata::conformance
