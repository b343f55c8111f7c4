// The table of kernel cases.

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <string_view>
#include <utility>

#include "core/conformance/checks.h"
#include "core/conformance/conformance.h"
#include "core/conformance/expert_checks.h"
#include "core/conformance/quantized_cases.h"
#include "core/conformance/recurrent_checks.h"
#include "core/conformance/transport_cases.h"
#include "core/random.h"

namespace strata::conformance {
namespace {

constexpr auto kRms = ops::NormKind::rms;
constexpr auto kLayer = ops::NormKind::layer;
constexpr auto kGelu = ops::ActivationKind::gelu_tanh;
constexpr auto kSilu = ops::ActivationKind::silu;
constexpr auto kDense = Layout::dense;
constexpr auto kStrided = Layout::strided;
constexpr auto kMisaligned = Layout::misaligned;

struct Size {
  int64_t tokens = 0;
  Layout layout = kDense;
  int64_t repeats = 1;
};

Remedy remedy_for(std::string_view op) {
  if (op == "attention") return Remedy::other_attention;
  const bool is_product = op.starts_with("pair") || op.starts_with("adapted_pair") || op.starts_with("lora");
  return is_product ? Remedy::unfused_products : Remedy::none;
}

// Each method adds one row of the table: a case in each of the dtypes for each op of a family.
class Table {
 public:
  explicit Table(std::vector<DType> dtypes) : dtypes_(std::move(dtypes)) {}

  std::vector<Case> take() { return std::move(cases_); }
  void append(const std::vector<Case>& more) { cases_.insert(cases_.end(), more.begin(), more.end()); }

  void linear(std::string_view label, Size size, const LinearCase& c) {
    add("linear", label, size, check_linear, c);
    add("linear_backward_input", label, size, check_linear_backward_input, c);
    add("linear_backward_weights", label, size, check_linear_backward_weights, c);
  }
  void linear_to_fp32(std::string_view label, Size size, const LinearCase& c) {
    add_one("linear_to_fp32", label, DType::bf16, size, check_linear_to_fp32, c);
  }
  void norm(std::string_view label, Size size, const NormCase& c) {
    add("norm", label, size, check_norm, c);
    add("norm_backward", label, size, check_norm_backward, c);
  }
  void rotated_norm(std::string_view label, Size size, const NormCase& c) {
    add("norm_with_rope", label, size, check_rotated_norm, c);
    add("norm_with_rope_backward", label, size, check_rotated_norm_backward, c);
  }
  void rope(std::string_view label, Size size, const RopeCase& c) { add("rope", label, size, check_rope, c); }
  void repeat_heads(std::string_view label, Size size, const RepeatCase& c) {
    add("repeat_heads", label, size, check_repeat_heads, c);
    add("repeat_heads_backward", label, size, check_repeat_heads_backward, c);
  }
  void attention(std::string_view label, Layout layout, AttentionCase c, int64_t repeats = 1) {
    if (c.shape.scale == 0) c.shape.scale = 1 / std::sqrt(static_cast<float>(c.shape.head_size));
    const int64_t tokens = std::accumulate(c.lengths.begin(), c.lengths.end(), int64_t{0});
    add("attention", label, {tokens, layout, repeats}, check_attention, c);
  }
  void cached_attention(std::string_view label, Size size, const ops::AttentionShape& shape) {
    add("cached_attention", label, size, check_cached_attention,
        AttentionCase{shape, {static_cast<int32_t>(size.tokens)}, true});
  }
  void activation(std::string_view label, Size size, const ActivationCase& c) {
    add("activation", label, size, check_activation, c);
    add("activation_backward", label, size, check_activation_backward, c);
  }
  void pair(std::string_view label, Size size, const PairCase& c) {
    add("pair", label, size, check_pair, c);
    add("pair_backward", label, size, check_pair_backward, c);
  }
  void lora(std::string_view label, Size size, const LoraCase& c) {
    add("lora", label, size, check_lora, c);
    add("lora_backward", label, size, check_lora_backward, c);
  }
  void adapted_pair(std::string_view label, Size size, const AdaptedPairCase& c) {
    add("adapted_pair", label, size, check_adapted_pair, c);
    add("adapted_pair_backward", label, size, check_adapted_pair_backward, c);
  }
  void embedding(std::string_view label, Size size, const EmbeddingCase& c) {
    add("embedding", label, size, check_embedding, c);
    add("embedding_backward", label, size, check_embedding_backward, c);
  }
  void cross_entropy(std::string_view label, Size size, const CrossEntropyCase& c) {
    add("cross_entropy", label, size, check_cross_entropy, c);
  }
  void cross_entropy_parts(std::string_view label, Size size, const CrossEntropyCase& c) {
    add("cross_entropy_part", label, size, check_cross_entropy_parts, c);
  }
  void addition(std::string_view label, Size size, int64_t columns) {
    add("add", label, size, check_add, ElementwiseCase{columns});
    add("scale", label, size, check_scale, ElementwiseCase{columns});
    add("stored_scale", label, size, check_stored_scale, ElementwiseCase{columns});
    add("soft_cap", label, size, check_soft_cap, ElementwiseCase{columns});
  }
  void sum(std::string_view label, Size size, const SumCase& c) {
    add_one("sum", label, DType::f32, size, check_sum, c);
  }
  void adamw(std::string_view label, Size size, const AdamWCase& c) {
    add("adamw", label, size, check_adamw, c);
  }
  void adamw8(std::string_view label, Size size, const AdamWCase& c) {
    add("adamw8", label, size, check_adamw8, c);
    for (Case& added : std::span(cases_).last(dtypes_.size())) added.features = {Feature::moments_in_8_bits};
  }
  void convert(std::string_view label, Size size, int64_t columns) {
    for (const DType to : {DType::f32, DType::bf16}) {
      add("convert", fmt::format("{}_to_{}_from", label, name_of(to)), size, check_convert,
          ConvertCase{columns, to});
    }
  }
  void zero(std::string_view label, DType dtype, Size size, int64_t columns) {
    add_one("zero", label, dtype, size, check_zero, ElementwiseCase{columns});
  }

 private:
  template <typename Details>
  using Check = void (*)(Trial&, const Details&);

  template <typename Details>
  void add(std::string_view op, std::string_view label, Size size, Check<Details> check,
           const Details& details) {
    for (const DType dtype : dtypes_) add_one(op, label, dtype, size, check, details);
  }

  template <typename Details>
  void add_one(std::string_view op, std::string_view label, DType dtype, Size size, Check<Details> check,
               const Details& details) {
    std::string name = fmt::format("{}_{}_{}", op, label, name_of(dtype));
    const uint64_t seed = random_key(0, name);
    cases_.push_back({std::move(name), remedy_for(op), [=](Device& device) {
                        Trial trial(device, {dtype, size.layout, size.tokens, size.repeats}, seed);
                        check(trial, details);
                      }});
  }

  std::vector<DType> dtypes_;
  std::vector<Case> cases_;
};

// Each op has a case that its fast path takes, and an odd one.
void add_quick(Table& t) {
  t.linear("aligned", {48}, {.in = 64, .out = 96, .bias = true, .accumulate = true});
  t.linear("odd", {7, kMisaligned}, {.in = 13, .out = 19, .residual = true});
  t.linear("in_place", {33, kStrided}, {.in = 16, .out = 72, .residual = true, .in_place = true});
  t.linear_to_fp32("aligned", {19}, {.in = 72, .out = 64});
  t.norm("frozen", {5}, {.kind = kLayer, .width = 64, .frozen = true});
  t.norm("rms", {9}, {.kind = kRms, .width = 896, .residual = true, .accumulate = true});
  t.norm("layer_odd", {5, kMisaligned}, {.kind = kLayer, .width = 77, .bias = true});
  t.norm("per_head", {5, kStrided}, {.kind = kRms, .width = 128, .heads = 3, .in_place = true});
  t.norm("offset", {5}, {.width = 64, .offset = 1});
  t.rotated_norm("head_128", {5, kStrided}, {.width = 128, .heads = 3});
  t.rope("aligned", {9, kStrided}, {.heads = 3, .head_size = 64});
  t.rope("odd_backward", {5, kMisaligned}, {.heads = 3, .head_size = 6, .backward = true});
  t.rope("adjacent", {5, kStrided}, {.heads = 3, .head_size = 192, .rotated = 64, .adjacent = true});
  t.repeat_heads("aligned", {5, kStrided}, {.heads = 3, .head_size = 192, .shared = 64});
  t.attention("head_64_grouped", kDense, {{4, 2, 64}, {70, 1, 25}, true});
  t.attention("head_128_window", kDense, {{2, 1, 128, 24}, {5, 67}, true});
  t.attention("head_6", kMisaligned, {{3, 3, 6}, {9, 1, 4}});
  t.cached_attention("grouped", {45}, {4, 2, 64, 0, 0.125F});
  t.activation("gated_silu", {6}, {.kind = kSilu, .width = 256, .gated = true});
  t.activation("gelu_odd", {5, kMisaligned}, {.kind = kGelu, .width = 37, .in_place = true});
  t.pair("gated_silu", {9, kDense, 31}, {.depth = 264, .activation = {kSilu, 264, true}});
  t.lora("three_modules", {27}, {.in = 264, .outs = {40, 8, 24}, .rank = 16});
  t.lora("odd", {5, kMisaligned}, {.in = 13, .outs = {7, 9}, .rank = 3, .gap = 1});
  t.adapted_pair("gated_silu", {9}, {.depth = 72, .rank = 16, .activation = {kSilu, 136, true}});
  t.embedding("aligned", {40}, {.entries = 23, .width = 64, .skipped_id = 22});
  t.embedding("odd", {9, kMisaligned}, {.entries = 50, .width = 13, .accumulate = true});
  t.embedding("part", {40}, {.entries = 23, .width = 16, .skipped_id = 9, .held = Range{8, 8}});
  t.cross_entropy_parts("padded", {6}, {.classes = 1003, .padding = 10, .backward = true, .parts = 2});
  t.cross_entropy_parts("odd_forward", {4, kMisaligned}, {.classes = 37, .parts = 3});
  t.cross_entropy("padded", {6}, {.classes = 1003, .padding = 21, .backward = true});
  t.cross_entropy_parts("z_loss", {4}, {.classes = 37, .backward = true, .parts = 2, .z_loss = 0.05F});
  t.cross_entropy("z_loss", {4}, {.classes = 37, .padding = 3, .backward = true, .z_loss = 0.05F});
  t.cross_entropy("odd_forward", {4, kMisaligned}, {.classes = 37});
  t.sum("squares", {20000}, {.squares = true, .accumulate = true});
  t.sum("nan", {77, kMisaligned}, {.last = std::numeric_limits<double>::quiet_NaN()});
  t.adamw("aligned", {2048}, {.decayed_elements = 1001});
  t.adamw("odd_first_step", {77, kMisaligned}, {.decayed_elements = 77, .first_step = true});
  t.adamw("bf16_state", {203}, {.decayed_elements = 101, .moments = DType::bf16, .one_copy = true});
  t.adamw8("aligned", {1280}, {.decayed_elements = 301});
  t.convert("aligned", {5}, 64);
  t.addition("aligned", {5}, 64);
  t.addition("odd", {3, kMisaligned}, 19);
  t.zero("odd", DType::bf16, {3, kMisaligned}, 37);
}

void add_linear(Table& t) {
  t.linear("one_element", {1}, {.in = 1, .out = 1, .bias = true});
  t.linear("one_row", {1}, {.in = 40, .out = 24, .residual = true, .accumulate = true});
  t.linear("one_column", {9, kStrided}, {.in = 17, .out = 1, .bias = true});
  t.linear("plain", {32}, {.in = 32, .out = 16});
  t.linear("strided", {33, kStrided}, {.in = 48, .out = 72, .bias = true, .residual = true});
  t.linear("misaligned", {16, kMisaligned},
           {.in = 32, .out = 64, .bias = true, .residual = true, .accumulate = true});
  t.linear("deep_in_place", {3, kMisaligned}, {.in = 2051, .out = 801, .residual = true, .in_place = true});
  t.linear_to_fp32("deep_odd", {5, kMisaligned}, {.in = 801, .out = 7});
  t.linear("deep", {3}, {.in = 2051, .out = 10});
  t.linear("wide", {3}, {.in = 10, .out = 2051, .bias = true});
  t.linear("many_rows", {531}, {.in = 8, .out = 24, .bias = true, .accumulate = true});
  t.linear("very_many_rows", {2051}, {.in = 2, .out = 72, .bias = true, .accumulate = true});
}

void add_lora(Table& t) {
  t.lora("one_row", {1}, {.in = 8, .outs = {8}, .rank = 8});
  t.lora("several_steps", {35, kStrided}, {.in = 520, .outs = {256, 8, 528}, .rank = 8, .gap = 8});
  t.lora("apart", {35, kStrided}, {.in = 40, .outs = {776, 16}, .rank = 24, .gap = 16, .apart = true});
  t.lora("apart_with_many_rows", {9, kDense, 29}, {.in = 8, .outs = {776, 520}, .rank = 8, .apart = true});
  t.lora("one_module_apart", {16}, {.in = 24, .outs = {40}, .rank = 48, .apart = true});
  t.lora("four_modules", {16}, {.in = 24, .outs = {48, 16, 8, 8}, .rank = 8});
  t.lora("rank_32", {16}, {.in = 24, .outs = {16, 8, 8}, .rank = 32});
  t.lora("rank_56", {3}, {.in = 16, .outs = {16, 8}, .rank = 56});
  t.lora("rank_4", {3, kStrided}, {.in = 16, .outs = {16, 8}, .rank = 4});
  t.lora("odd_gap", {3, kStrided}, {.in = 16, .outs = {16, 8}, .rank = 8, .gap = 4});
  t.adapted_pair("one_row", {1}, {.depth = 8, .rank = 8, .activation = {kSilu, 8, true}});
  t.adapted_pair("rank_72", {33, kStrided}, {.depth = 64, .rank = 72, .activation = {kGelu, 264, true}});
  t.adapted_pair("rank_4", {5}, {.depth = 16, .rank = 4, .activation = {kSilu, 16, true}});
  t.adapted_pair("ungated", {5}, {.depth = 16, .rank = 8, .activation = {kGelu, 16}});
}

void add_norm(Table& t) {
  for (const ops::NormKind kind : {kRms, kLayer}) {
    const bool bias = kind == kLayer;
    const auto label = [&](std::string_view rest) {
      return fmt::format("{}_{}", bias ? "layer" : "rms", rest);
    };
    t.norm(label("one_row"), {1}, {.kind = kind, .width = 6, .bias = bias});
    t.norm(label("768"), {5, kStrided},
           {.kind = kind, .width = 768, .bias = bias, .residual = true, .in_place = true});
    t.norm(label("2050"), {3}, {.kind = kind, .width = 2050, .bias = !bias, .accumulate = true});
    t.norm(label("4096"), {2}, {.kind = kind, .width = 4096, .bias = bias, .in_place = true});
    t.norm(label("8192"), {2}, {.kind = kind, .width = 8192, .bias = bias, .residual = true});
    t.norm(label("many_rows"), {261}, {.kind = kind, .width = 16, .bias = bias, .accumulate = true});
    t.norm(label("misaligned_heads"), {3, kMisaligned},
           {.kind = kind, .width = 16, .heads = 5, .bias = bias, .residual = true, .in_place = true});
    t.norm(label("below_epsilon"), {3}, {.kind = kind, .width = 64, .radius = 1e-3, .centre = 0});
  }
  t.norm("layer_12288", {7},
         {.kind = kLayer, .width = 12288, .bias = true, .residual = true, .in_place = true});
  t.norm("rms_1536", {43}, {.kind = kRms, .width = 1536, .residual = true, .in_place = true});
  t.norm("layer_large_mean", {3}, {.kind = kLayer, .width = 256, .bias = true, .centre = 30});
  t.norm("offset_odd", {5, kMisaligned}, {.kind = kLayer, .width = 21, .bias = true, .offset = 1});
  t.norm("offset_wide", {2}, {.width = 8200, .residual = true, .offset = 1});
  t.norm("weightless", {5, kStrided},
         {.width = 72, .heads = 3, .frozen = true, .offset = 1, .weightless = true});
  t.norm("weightless_wide", {2}, {.width = 8200, .frozen = true, .offset = 1, .weightless = true});
  t.rotated_norm("many_rows", {531, kStrided}, {.width = 16, .heads = 3});
  t.rotated_norm("one_head", {1}, {.width = 64});
  t.rotated_norm("layer", {7, kStrided}, {.kind = kLayer, .width = 256, .heads = 2, .bias = true});
  t.rotated_norm("head_1024", {3, kStrided}, {.width = 1024, .heads = 2});
  t.rotated_norm("head_80", {5, kStrided}, {.width = 80, .heads = 3});
  t.rotated_norm("head_6", {5, kStrided}, {.width = 6, .heads = 3});
  t.rotated_norm("misaligned", {5, kMisaligned}, {.width = 64, .heads = 2});
  t.norm("rms_zeros", {2}, {.kind = kRms, .width = 24, .radius = 0, .centre = 0});
}

void add_attention(Table& t) {
  t.attention("one_token", kDense, {{2, 1, 64}, {1}});
  t.attention("single_tokens", kStrided, {{2, 2, 8}, {1, 1, 1, 1, 1}});
  t.attention("head_2", kDense, {{3, 1, 2}, {17, 2}, true});
  t.attention("head_80", kStrided, {{2, 2, 80}, {33, 8}});
  t.attention("head_64_misaligned", kMisaligned, {{2, 1, 64}, {19, 6}, true});
  t.attention("head_128", kDense, {{1, 1, 128}, {40}});
  t.attention("equal_lengths", kStrided, {{4, 2, 16}, {128, 128}});
  t.attention("whole_windows", kDense, {{2, 1, 16, 24}, {128}, true}, 2);
  t.attention("head_24", kStrided, {{4, 2, 24}, {33, 8, 20}});
  t.attention("head_24_ungrouped", kStrided, {{2, 2, 24}, {33, 8}});
  t.attention("head_256", kDense, {{2, 1, 256}, {11, 3}});
  t.attention("groups_of_three", kStrided, {{6, 2, 16, 0, 0.4F}, {12, 21}, true});
  t.attention("tile_edges", kDense, {{1, 1, 8}, {63, 64, 1, 65, 129}});
  t.attention("long", kDense, {{2, 1, 8}, {3, 530}, true});
  t.attention("long_window", kDense, {{1, 1, 8, 130}, {530, 7}});
  t.attention("window_1", kDense, {{2, 1, 8, 1}, {9, 4}});
  t.attention("window_5", kMisaligned, {{2, 2, 6, 5}, {4, 5, 6, 70}, true});
  t.attention("window_unreached", kDense, {{2, 1, 16, 4096}, {20, 3}});
  t.cached_attention("one_key", {1}, {2, 1, 8, 0, 1});
  t.cached_attention("long_odd", {261, kMisaligned}, {2, 2, 6, 0, 3});
  t.cached_attention("head_264", {5, kStrided}, {2, 1, 264, 0, 0.1F});
  t.cached_attention("many_rounds", {4200}, {1, 1, 8, 0, 1});
  t.cached_attention("all_features", {70, kStrided}, {4, 2, 72, 0, 0.3F, 24, 2, true});
  t.attention("large_scores", kDense, {{2, 1, 16}, {70, 5}, false, 12});
  t.attention("rising_scores", kDense, {{1, 1, 16, 0, 3}, {300}, false, 6});
}

// Each size of head that a back end may have a kernel for gets documents that cross its tiles.
void add_attention_features(Table& t) {
  for (const int64_t size : {64, 128, 256, 512}) {
    t.attention(fmt::format("tiles_{}", size), kStrided, {{1, 1, size}, {5, 135}});
    t.attention(fmt::format("all_features_{}", size), kDense,
                {{2, 1, size, 20, 0, size / 2, 1.5F, true}, {45, 1, 24}, true});
  }
  t.attention("latent", kDense, {{.heads = 1, .kv_heads = 1, .head_size = 192, .value_size = 128}, {131, 9}});
  t.attention("wider_values", kStrided,
              {{.heads = 4, .kv_heads = 2, .head_size = 8, .value_size = 72}, {20, 13}});
  t.attention("capped", kDense, {{.heads = 2, .kv_heads = 1, .head_size = 16, .cap = 50}, {40, 3}, true, 12});
  t.attention("sinks", kDense,
              {.shape = {.heads = 6, .kv_heads = 2, .head_size = 8, .has_sinks = true},
               .lengths = {33, 1, 6},
               .accumulate = true});
  t.attention("all_features_misaligned", kMisaligned, {{4, 2, 6, 9, 0, 10, 1.5F, true}, {19, 6}, true});
  t.attention("head_520", kDense, {{1, 1, 520}, {9, 2}});
  // Enough tiles of keys that the emulator's small GPU deals a group's heads to fewer blocks, or to one.
  t.attention("uneven_parts", kDense, {{5, 1, 8}, {130, 6}, true}, 5);
  t.attention("whole_groups", kDense, {{8, 4, 8}, {50, 3}, true}, 8);
}

void add_elementwise(Table& t) {
  t.rope("one_row", {1}, {.heads = 1, .head_size = 2});
  t.rope("head_80", {7}, {.heads = 2, .head_size = 80});
  t.rope("head_128_backward", {35}, {.heads = 5, .head_size = 128, .backward = true});
  t.rope("misaligned", {4, kMisaligned}, {.heads = 2, .head_size = 64});
  t.rope("adjacent_odd_backward", {5, kMisaligned},
         {.heads = 2, .head_size = 42, .backward = true, .adjacent = true});
  t.repeat_heads("odd", {7, kMisaligned}, {.heads = 5, .head_size = 22, .shared = 19});
  t.repeat_heads("whole", {1}, {.heads = 2, .head_size = 8, .shared = 8});
  t.rope("quarter", {7, kStrided}, {.heads = 3, .head_size = 256, .rotated = 64});
  t.rope("part_of_odd_head", {5}, {.heads = 4, .head_size = 18, .backward = true, .rotated = 16});
  for (const auto kind : {kGelu, kSilu, ops::ActivationKind::sigmoid, ops::ActivationKind::identity}) {
    const std::string label = fmt::format("factor_{}", static_cast<int>(kind));
    t.activation(label, {5, kStrided}, {.kind = kind, .width = 520, .in_place = true, .factor = true});
    t.activation(label + "_saturated_odd", {3, kMisaligned},
                 {.kind = kind, .width = 21, .radius = 200, .factor = true});
  }
  for (const ops::ActivationKind kind : {kGelu, kSilu}) {
    const auto label = [&](std::string_view rest) {
      return fmt::format("{}_{}", kind == kGelu ? "gelu" : "silu", rest);
    };
    t.activation(label("one_element"), {1}, {.kind = kind, .width = 1});
    t.activation(label("in_place"), {3}, {.kind = kind, .width = 2304, .in_place = true});
    t.activation(label("gated_odd"), {7, kStrided}, {.kind = kind, .width = 21, .gated = true});
    t.activation(label("gated_misaligned"), {3, kMisaligned}, {.kind = kind, .width = 32, .gated = true});
    t.activation(label("saturated"), {4, kStrided},
                 {.kind = kind, .width = 64, .gated = true, .radius = 200});
  }
  t.pair("one_row", {1}, {.depth = 8, .activation = {kSilu, 8, true}});
  t.pair("strided", {131, kStrided}, {.depth = 72, .activation = {kGelu, 136, true}});
  t.pair("misaligned", {5, kMisaligned}, {.depth = 16, .activation = {kSilu, 16, true}});
  t.pair("odd_width", {5, kStrided}, {.depth = 16, .activation = {kSilu, 12, true}});
  t.pair("biased", {5}, {.depth = 16, .activation = {kSilu, 16, true}, .bias = true});
  t.pair("ungated", {5}, {.depth = 16, .activation = {kGelu, 16, false, true}});
  t.convert("one_row", {1}, 4099);
  t.convert("strided", {7, kStrided}, 24);
  t.convert("misaligned", {5, kMisaligned}, 19);
  t.addition("one_long_row", {1}, 70001);
  t.addition("strided", {7, kStrided}, 24);
  t.zero("aligned", DType::f32, {9}, 512);
  t.zero("one_element", DType::f64, {1}, 1);
  t.zero("odd", DType::i32, {1, kMisaligned}, 5);
}

void add_vocabulary(Table& t) {
  t.embedding("one_row", {1}, {.entries = 3, .width = 1});
  t.embedding("one_id", {70, kStrided}, {.entries = 1, .width = 24, .accumulate = true});
  t.embedding("skipped_zero", {30, kMisaligned}, {.entries = 4, .width = 5, .skipped_id = 0});
  t.embedding("many_rows", {1100}, {.entries = 300, .width = 8});
  t.embedding("frequent_ids", {900}, {.entries = 3, .width = 16, .skipped_id = 1});
  t.embedding("wide", {5}, {.entries = 3, .width = 2056, .accumulate = true});
  t.embedding("last_part", {70, kMisaligned},
              {.entries = 9, .width = 5, .accumulate = true, .held = Range{6, 3}});
  t.embedding("empty_part", {7}, {.entries = 3, .width = 8, .held = Range{3, 0}});
  t.cross_entropy_parts("gpt2", {3}, {.classes = 50257, .padding = 87, .backward = true, .parts = 2});
  t.cross_entropy_parts("empty_part", {9, kMisaligned}, {.classes = 5, .backward = true, .parts = 4});
  t.cross_entropy_parts("large_logits", {5, kStrided},
                        {.classes = 200, .backward = true, .radius = 300, .parts = 8});
  t.cross_entropy_parts("negative_logits", {5},
                        {.classes = 99, .backward = true, .centre = -200, .parts = 3});
  t.cross_entropy_parts("capped", {6},
                        {.classes = 203, .padding = 2, .backward = true, .parts = 2, .cap = 6});
  t.cross_entropy("capped", {6}, {.classes = 203, .padding = 5, .backward = true, .cap = 6});
  t.cross_entropy_parts(
      "capped_z_loss", {6},
      {.classes = 203, .padding = 2, .backward = true, .parts = 2, .cap = 6, .z_loss = 0.01F});
  t.cross_entropy("capped_z_loss", {6},
                  {.classes = 203, .padding = 5, .backward = true, .cap = 6, .z_loss = 0.01F});
  t.cross_entropy("negative_z_loss", {5}, {.classes = 99, .backward = true, .centre = -200, .z_loss = 0.01F});
  t.cross_entropy("one_class", {1}, {.classes = 1, .padding = 7, .backward = true});
  t.cross_entropy("unpadded", {33, kStrided}, {.classes = 64, .backward = true});
  t.cross_entropy("padded_forward", {5}, {.classes = 250, .padding = 6});
  t.cross_entropy("misaligned", {7, kMisaligned}, {.classes = 301, .padding = 2, .backward = true});
  t.cross_entropy("gpt2", {3}, {.classes = 50257, .padding = 47, .backward = true});
  t.cross_entropy("qwen", {2}, {.classes = 151665, .padding = 271, .backward = true});
  t.cross_entropy("large_logits", {5}, {.classes = 200, .backward = true, .radius = 300});
  t.cross_entropy("negative_logits", {5}, {.classes = 99, .padding = 29, .backward = true, .centre = -200});
}

void add_optimizer(Table& t) {
  t.sum("one_element", {1}, {});
  t.sum("odd", {1031, kMisaligned}, {.accumulate = true});
  t.sum("long", {300007}, {.squares = true, .last = 30});
  t.sum("infinity", {4096}, {.squares = true, .last = -std::numeric_limits<double>::infinity()});
  t.sum("squares_nan", {70001},
        {.squares = true, .accumulate = true, .last = std::numeric_limits<double>::quiet_NaN()});
  t.adamw("one_element", {1}, {.decayed_elements = 1});
  t.adamw("no_decay", {515}, {.first_step = true});
  t.adamw("long", {70003}, {.decayed_elements = 40002});
  for (int mix = 0; mix < 8; ++mix) {
    AdamWCase c{.decayed_elements = 301,
                .gradient = mix % 2 == 0 ? DType::f32 : DType::bf16,
                .moments = mix / 2 % 2 == 0 ? DType::f32 : DType::bf16,
                .one_copy = mix >= 4,
                .first_element = (int64_t{3} << 32) - 203};
    const std::string label = fmt::format("{}_gradient_{}_moments{}", name_of(c.gradient), name_of(c.moments),
                                          c.one_copy ? "_one_copy" : "");
    t.adamw(label + "_across_2_32", {515}, c);
    c.first_element = 8;
    c.first_step = c.extremes = true;
    t.adamw(label + "_extremes", {1031}, c);
  }
  t.adamw("long_bf16_state", {70003, kMisaligned},
          {.moments = DType::bf16, .one_copy = true, .first_element = (int64_t{1} << 31) - 100});
  t.adamw8("first_step", {256}, {.decayed_elements = 256, .first_step = true});
  t.adamw8("odd_bf16_gradient", {2304, kMisaligned}, {.decayed_elements = 5, .gradient = DType::bf16});
  t.adamw8("extremes", {3840}, {.extremes = true});
  t.adamw8("long", {65792}, {.decayed_elements = 40002, .gradient = DType::bf16});
}

// Small enough for any device, and built as the large cases are.
void add_repeated(Table& t) {
  t.linear("repeated", {3, kStrided, 11}, {.in = 8, .out = 16, .bias = true, .accumulate = true});
  t.attention("repeated", kDense, {{2, 1, 8}, {5, 2}, true}, 6);
  t.cross_entropy("repeated", {3, kDense, 5}, {.classes = 30, .padding = 2, .backward = true});
  t.adamw("repeated", {33, kDense, 7}, {.decayed_elements = 33});
}

// Widths are those of Qwen2.5-1.5B and Llama-3-70B. Repeats are not a power of two bytes apart, so an index
// that wraps around meets other values.
void add_large(Table& t) {
  t.linear("qwen_mlp", {5, kDense, 3277}, {.in = 1536, .out = 17920, .accumulate = true});
  t.linear("qwen_qkv", {5, kDense, 3277}, {.in = 1536, .out = 2048, .bias = true, .residual = true});
  t.linear("past_2_31", {4, kDense, 4096}, {.in = 64, .out = 151936, .bias = true});
  t.norm("qwen", {61, kDense, 269}, {.kind = kRms, .width = 1536, .residual = true, .accumulate = true});
  t.norm("gpt2", {61, kDense, 269}, {.kind = kLayer, .width = 768, .bias = true, .residual = true});
  t.norm("heads", {61, kStrided, 269}, {.kind = kRms, .width = 128, .heads = 64, .in_place = true});
  t.norm("past_2_31", {61, kDense, 4400}, {.kind = kRms, .width = 8192, .in_place = true});
  t.rope("past_2_31", {61, kStrided, 4000}, {.heads = 72, .head_size = 128});
  t.attention("qwen", kDense, {{12, 2, 128}, {300, 1, 211}, true}, 32);
  t.attention("4096", kDense, {{1, 1, 64}, {4096, 3}, true}, 4);
  t.attention("window_1024", kDense, {{2, 1, 64, 1024}, {2100}, true}, 4);
  t.attention("whole_sequences", kDense, {{12, 2, 128}, {512}, true}, 32);
  t.attention("gemma", kDense, {{8, 4, 256, 300, 0, 256, 50}, {500, 12}, true}, 16);
  t.attention("head_512", kDense, {{8, 2, 512}, {290, 3}, true}, 16);
  t.attention("gpt_oss", kDense, {{64, 8, 64, 128, 0, 64, 0, true}, {300, 7}, true}, 16);
  t.cached_attention("qwen", {20000}, {12, 2, 128, 0, 0.09F});
  t.attention("past_2_31", kDense, {{64, 8, 128}, {255}, true}, 830);
  t.activation("past_2_31", {13, kDense, 5800}, {.kind = kSilu, .width = 28672, .gated = true});
  t.pair("qwen", {5, kDense, 3277}, {.depth = 1536, .activation = {kSilu, 8960, true}});
  t.pair("every_row", {4500, kStrided}, {.depth = 72, .activation = {kSilu, 2056, true}});
  t.pair("past_2_31", {13, kDense, 5800}, {.depth = 64, .activation = {kSilu, 28672, true}});
  t.lora("qwen_qkv", {61, kDense, 269}, {.in = 1536, .outs = {1536, 256, 256}, .rank = 16});
  t.lora("qwen_few_tokens", {16}, {.in = 1536, .outs = {1536, 256, 256}, .rank = 16});
  t.lora("past_2_31", {13, kDense, 41500}, {.in = 64, .outs = {2048, 2048}, .rank = 16});
  t.adapted_pair("every_row", {4500, kStrided}, {.depth = 72, .rank = 16, .activation = {kSilu, 2056, true}});
  t.embedding("qwen_vocabulary", {1021, kDense, 16}, {.entries = 151936, .width = 64});
  t.embedding("past_2_31", {61, kDense, 4400}, {.entries = 100, .width = 8192});
  t.cross_entropy("16384_by_151936", {16, kDense, 1024},
                  {.classes = 151665, .padding = 271, .backward = true});
  t.sum("past_2_31", {8000008, kDense, 270}, {.squares = true});
  t.adamw("past_2_31", {1000008, kDense, 2150}, {.decayed_elements = 1000008});
  t.convert("past_2_31", {61, kDense, 4400}, 8192);
  t.addition("past_2_31", {61, kDense, 4400}, 8192);
  t.zero("past_2_31", DType::bf16, {61, kDense, 4400}, 8192);
}

std::vector<Case> only_for(Feature feature, std::vector<Case> cases) {
  for (Case& each : cases) each.features.insert(feature);
  return cases;
}

}  // namespace

std::vector<Case> kernel_cases(Depth depth) {
  if (depth == Depth::large) {
    Table table({DType::bf16});
    add_large(table);
    table.append(fp8_cases(depth));
    table.append(recurrent_cases(depth));
    table.append(only_for(Feature::experts, expert_cases(depth)));
    table.append(quantized_cases(depth));
    return table.take();
  }
  Table table({DType::f32, DType::bf16});
  add_quick(table);
  if (depth == Depth::full) {
    for (const auto add : {add_linear, add_lora, add_norm, add_attention, add_attention_features,
                           add_elementwise, add_vocabulary, add_optimizer, add_repeated}) {
      add(table);
    }
  }
  table.append(fp8_cases(depth));
  table.append(only_for(Feature::transport, transport_cases(depth)));
  table.append(recurrent_cases(depth));
  table.append(only_for(Feature::experts, expert_cases(depth)));
  table.append(quantized_cases(depth));
  return table.take();
}

std::vector<Case> many_tile_cases() {
  Table table({DType::bf16});
  table.pair("many_tiles", {13, kDense, 700}, {.depth = 136, .activation = {kSilu, 2056, true}});
  table.append(only_for(Feature::experts, wide_tile_expert_cases()));
  return table.take();
}

std::vector<Case> attention_cases(ops::AttentionShape shape, DType dtype) {
  shape.window = std::min<int64_t>(shape.window, 40);
  Table table({dtype});
  // The first document crosses the edge of a 128-token tile, unless so many heads would slow the reference.
  const int32_t length = shape.heads * shape.head_size <= 4096 ? 133 : 69;
  table.attention("job_shape", kDense, {shape, {length, 1, 26}, true});
  if (dtype != DType::bf16) return table.take();
  // A GPU may have other kernels for whole sequences, for many documents, and for a single tile.
  table.attention("job_shape_whole", kDense, {shape, {128}, true}, 2);
  std::vector<int32_t> many(33, 1);
  many.push_back(45);
  table.attention("job_shape_many", kDense, {shape, many, true}, 2);
  table.attention("job_shape_one_tile", kDense, {shape, many, true});
  return table.take();
}

}  // namespace strata::conformance
