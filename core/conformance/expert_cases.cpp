// The table of cases for a mixture of experts.

#include <fmt/core.h>

#include <string_view>
#include <utility>

#include "core/conformance/expert_checks.h"
#include "core/random.h"

namespace strata::conformance {
namespace {

constexpr auto kSigmoids = ops::RouterPolicy::Scores::sigmoid;
constexpr ops::ExpertCurve kGeluCurve{ops::ExpertCurve::Kind::gelu_tanh};
constexpr ops::ExpertCurve kClampedCurve{ops::ExpertCurve::Kind::clamped, 2, 1.702F};

struct ExpertTable {
  void router(std::string_view label, int64_t tokens, Layout layout, const RouterCase& c) {
    if (c.logits != Logits::steep) add("route", label, tokens, layout, check_route, c);
    if (c.logits != Logits::not_finite) add("route_backward", label, tokens, layout, check_route_backward, c);
  }
  void balance(std::string_view label, int64_t count, Layout layout, const BalanceCase& c) {
    add_one("balance", label, {DType::f32, layout, count}, check_balance, c);
  }
  void sort(std::string_view label, int64_t tokens, Layout layout, const SortCase& c) {
    add_one("sort_routes", label, {DType::i32, layout, tokens}, check_sort_routes, c);
  }
  void scale_rows(std::string_view label, int64_t tokens, Layout layout, const ScaleRowsCase& c) {
    add("scale_rows", label, tokens, layout, check_scale_rows, c);
  }

  void products(std::string_view label, int64_t tokens, Layout layout, ExpertCase c) {
    add("grouped_linear", label, tokens, layout, check_grouped_linear, c);
    add("grouped_linear_backward_weights", label, tokens, layout, check_grouped_linear_backward_weights, c);
    c.backward = true;
    add("grouped_linear_backward", label, tokens, layout, check_grouped_linear, c);
    if (!c.gathers) return;
    add("grouped_linear_backward_weights_of_down", label, tokens, layout,
        check_grouped_linear_backward_weights, c);
  }
  void rowwise(std::string_view label, int64_t tokens, Layout layout, const ExpertCase& c) {
    add("expert_activation", label, tokens, layout, check_expert_activation, gated(c));
    add("expert_activation_backward", label, tokens, layout, check_expert_activation_backward, c);
    add("combine_routes", label, tokens, layout, check_combine_routes, c);
  }

  // The pairs of a layer whose tokens are `in` wide, and whose experts `out`.
  void pairs(std::string_view label, int64_t tokens, Layout layout, const ExpertCase& c) {
    ExpertCase up = c, down = c;
    up.gathers = true;
    std::swap(down.in, down.out);
    add("grouped_pair_activated", label, tokens, layout, check_activated_pair, gated(up));
    add("grouped_pair_combined", label, tokens, layout, check_combined_pair, down);
    up.backward = down.backward = true;
    down.in *= 2;
    add("grouped_pair_activated_backward", label, tokens, layout, check_activated_pair_backward, up);
    add("grouped_pair_combined_backward", label, tokens, layout, check_combined_pair, down);
  }

  void all(std::string_view label, int64_t tokens, Layout layout, const ExpertCase& c) {
    products(label, tokens, layout, c);
    rowwise(label, tokens, layout, c);
    ExpertCase paired = c;
    paired.gathers = false;
    pairs(label, tokens, layout, paired);
  }

  static ExpertCase gated(ExpertCase c) {
    c.out *= 2;
    return c;
  }

  template <typename Details>
  void add(std::string_view op, std::string_view label, int64_t tokens, Layout layout,
           void (*check)(Trial&, const Details&), const Details& details) {
    for (const DType dtype : dtypes) add_one(op, label, {dtype, layout, tokens}, check, details);
  }

  template <typename Details>
  void add_one(std::string_view op, std::string_view label, Setting setting,
               void (*check)(Trial&, const Details&), const Details& details) {
    std::string name = fmt::format("{}_{}_{}", op, label, name_of(setting.dtype));
    const uint64_t seed = random_key(0, name);
    const bool is_product = op.starts_with("grouped") && setting.dtype == DType::bf16;
    cases.push_back(
        {std::move(name), is_product ? Remedy::unfused_products : Remedy::none, [=](Device& device) {
           Trial trial(device, setting, seed);
           check(trial, details);
         }});
  }

  std::vector<DType> dtypes;
  std::vector<Case> cases;
};

void add_quick_experts(ExpertTable& t) {
  using enum Layout;
  t.router(
      "softmax", 9, dense,
      {.experts = 64, .policy = {.chosen = 8, .renormalises = true}, .padding = 2, .has_optional = true});
  t.router("grouped_sigmoid", 7, misaligned,
           {.experts = 20,
            .policy = {kSigmoids, 3, true, 2.5F, 4, 2},
            .has_optional = true,
            .has_choice_bias = true});
  t.balance("both", 23, dense, {});
  t.sort("some_held", 37, dense, {.experts = 12, .held = 5, .chosen = 3, .padding = 4});
  t.scale_rows("dots", 5, dense, {.width = 72, .accumulate = true, .dots = true});
  t.all("aligned", 24, dense, {.rows = {2, {19, 0, 5}, 3, 2}, .in = 64, .out = 32, .gathers = true});
  t.all("odd", 9, misaligned,
        {.rows = {3, {4, 7, 0, 6}, 2, 3, Range{3, 13}},
         .in = 13,
         .out = 7,
         .gathers = true,
         .bias = true,
         .accumulate = true,
         .scale = 0.5F,
         .curve = kClampedCurve});
}

void add_routers(ExpertTable& t) {
  using enum Layout;
  t.router("one_expert", 1, dense, {.experts = 1});
  t.router("plain", 70, strided, {.experts = 8, .policy = {.chosen = 2}});
  t.router("all_chosen", 5, dense, {.experts = 32, .policy = {.chosen = 32, .renormalises = true}});
  t.router(
      "softmax_with_bias", 9, misaligned,
      {.experts = 37, .policy = {.chosen = 4, .scale = 1.5F}, .has_optional = true, .has_choice_bias = true});
  t.router("sigmoid", 9, dense, {.experts = 33, .policy = {kSigmoids, 5}, .has_optional = true});
  t.router(
      "groups_of_32", 6, strided,
      {.experts = 256, .policy = {kSigmoids, 8, true, 2.5F, 8, 4}, .padding = 1, .has_choice_bias = true});
  t.router("whole_groups", 9, dense, {.experts = 6, .policy = {kSigmoids, 4, true, 1, 3, 2}});
  t.router("most_experts", 3, dense, {.experts = 1024, .policy = {.chosen = 10}, .has_optional = true});
  t.router("many_tokens", 531, dense,
           {.experts = 5, .policy = {.chosen = 2}, .padding = 140, .has_optional = true});
  t.router("only_padding", 3, dense,
           {.experts = 4, .policy = {.chosen = 2}, .padding = 3, .has_optional = true});
  t.router("ties", 3, dense, {.experts = 70, .policy = {.chosen = 6}, .logits = Logits::equal});
  t.router("tied_groups", 3, dense,
           {.experts = 40, .policy = {kSigmoids, 7, false, 1, 8, 3}, .logits = Logits::equal});
  t.router("steep", 9, dense,
           {.experts = 24, .policy = {.chosen = 3}, .has_optional = true, .logits = Logits::steep});
  t.router("steep_sigmoid", 9, dense,
           {.experts = 24, .policy = {kSigmoids, 3, true}, .has_optional = true, .logits = Logits::steep});
  t.router("nan", 12, dense, {.experts = 40, .policy = {.chosen = 8}, .logits = Logits::not_finite});
  t.router("nan_groups", 12, strided,
           {.experts = 12,
            .policy = {kSigmoids, 6, true, 1, 4, 2},
            .has_choice_bias = true,
            .logits = Logits::not_finite});

  t.balance("frequencies", 1031, misaligned, {.bias = false});
  t.balance("bias", 5, dense, {.frequencies = false});
  t.sort("one_route", 1, dense, {.experts = 1});
  t.sort("many_tokens", 700, dense, {.experts = 64, .chosen = 8, .padding = 9});
  t.sort("same_choices", 300, strided, {.experts = 9, .chosen = 2, .same_choices = true});
  t.sort("one_held", 50, misaligned, {.experts = 7, .held = 1, .chosen = 3});
  t.sort("most_experts", 20, dense, {.experts = 1024, .chosen = 32});
  t.sort("only_padding", 4, dense, {.experts = 3, .chosen = 2, .padding = 4});
  t.scale_rows("odd", 7, misaligned, {.width = 21});
  t.scale_rows("wide", 3, strided, {.width = 2056, .dots = true});
}

void add_expert_rows(ExpertTable& t) {
  using enum Layout;
  t.all("one_element", 1, dense, {.rows = {1, {1}}, .in = 1, .out = 1, .gathers = true, .bias = true});
  t.all("no_rows", 5, dense, {.rows = {2, {0, 0}, 4, 3}, .in = 16, .out = 8, .gathers = true, .bias = true});
  t.all("outside_window", 6, strided,
        {.rows = {2, {3, 2}, 1, 6, Range{7, 4}}, .in = 16, .out = 8, .accumulate = true});
  t.all("one_busy_expert", 261, strided,
        {.rows = {1, {0, 261, 0}}, .in = 16, .out = 8, .gathers = true, .curve = kGeluCurve, .apart = true});
  t.all("inside_an_expert", 40, strided,
        {.rows = {2, {9, 40, 4}, 5, 0, Range{21, 17}},
         .in = 24,
         .out = 40,
         .bias = true,
         .accumulate = true,
         .scale = 2,
         .curve = kClampedCurve,
         .apart = true});
  t.all("many_experts", 12, dense,
        {.rows = {8, std::vector<int32_t>(70, 1), 2}, .in = 8, .out = 8, .gathers = true, .bias = true});
  t.products("shrink", 40, strided,
             {.rows = {2, {33, 6}, 1}, .in = 136, .out = 8, .gathers = true, .scale = 0.3F});
  t.products("expand", 40, strided,
             {.rows = {2, {33, 6}, 1}, .in = 16, .out = 136, .accumulate = true, .scale = 0.3F});
  t.products("rank_4", 9, dense, {.rows = {2, {7, 6}}, .in = 4, .out = 24});
  t.products("deep", 3, misaligned,
             {.rows = {2, {3, 2}},
              .in = 801,
              .out = 5,
              .gathers = true,
              .bias = true,
              .accumulate = true,
              .scale = 0.3F});
  t.products("wide", 3, dense, {.rows = {2, {1, 3}}, .in = 8, .out = 1048, .gathers = true, .bias = true});
  t.products("many_rows", 1100, dense,
             {.rows = {2, {2, 1100}}, .in = 8, .out = 8, .gathers = true, .bias = true});
  t.rowwise("wide", 3, strided, {.rows = {3, {3, 2, 3}}, .in = 520, .out = 1064, .bias = true});
  t.rowwise("most_chosen", 2, misaligned,
            {.rows = {32, std::vector<int32_t>(31, 2), 1},
             .in = 3,
             .out = 19,
             .curve = kGeluCurve,
             .backward = true});

  // Experts that end at, before and after the edges of a GPU's tiles, and widths that cross them.
  t.dtypes = {DType::bf16};
  t.all("tiles", 140, strided, {.rows = {3, {129, 0, 64, 15}, 7, 5}, .in = 136, .out = 72, .gathers = true});
  t.pairs("whole_tiles", 128, dense,
          {.rows = {2, {128, 3}},
           .in = 128,
           .out = 128,
           .bias = true,
           .accumulate = true,
           .curve = kClampedCurve});
}

// Widths are those of Qwen3-30B-A3B.
void add_large_experts(ExpertTable& t) {
  using enum Layout;
  t.router(
      "qwen", 16384, dense,
      {.experts = 128, .policy = {.chosen = 8, .renormalises = true}, .padding = 5, .has_optional = true});
  t.sort("qwen", 16384, dense, {.experts = 128, .held = 64, .chosen = 8});
  t.all("qwen", 300, dense, {.rows = {2, {300, 0, 131, 17}, 9}, .in = 2048, .out = 768, .gathers = true});
}

}  // namespace

std::vector<Case> expert_cases(Depth depth) {
  ExpertTable table{{DType::f32, DType::bf16}};
  if (depth == Depth::large) {
    table.dtypes = {DType::bf16};
    add_large_experts(table);
  } else {
    add_quick_experts(table);
  }
  if (depth == Depth::full) {
    add_routers(table);
    add_expert_rows(table);
  }
  return std::move(table.cases);
}

// The quick cases reach only a GPU's narrow tiles. These fill the wide ones, have more steps than a pipeline
// has stages, and more tiles than a GPU has multiprocessors.
std::vector<Case> wide_tile_expert_cases() {
  using enum Layout;
  ExpertTable t{{DType::bf16}};
  t.products("many_steps", 270, strided,
             {.rows = {2, {9, 0, 270}, 3, 2}, .in = 264, .out = 200, .gathers = true, .bias = true});
  t.pairs("wide_tiles", 70, dense,
          {.rows = {2, {70, 9}, 1}, .in = 72, .out = 264, .bias = true, .accumulate = true});
  t.products("many_tiles", 25, dense, {.rows = {8, std::vector<int32_t>(200, 1)}, .in = 72, .out = 72});
  return std::move(t.cases);
}

}  // namespace strata::conformance
