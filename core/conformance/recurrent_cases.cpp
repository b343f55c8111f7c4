// The table of cases for the convolution and the delta rule.

#include <fmt/core.h>

#include <numeric>
#include <string_view>
#include <utility>

#include "core/conformance/recurrent_checks.h"
#include "core/random.h"

namespace strata::conformance {
namespace {

struct RecurrentTable {
  void convolution(std::string_view label, Layout layout, const ConvolutionCase& c, int64_t repeats = 1) {
    add("convolution", label, layout, repeats, check_convolution, c);
    if (!c.history) add("convolution_backward", label, layout, repeats, check_convolution_backward, c);
  }
  void delta(std::string_view label, Layout layout, const GatedDeltaCase& c, int64_t repeats = 1) {
    add("gated_delta", label, layout, repeats, check_gated_delta, c);
    if (!c.state) add("gated_delta_backward", label, layout, repeats, check_gated_delta_backward, c);
  }

  template <typename Details>
  void add(std::string_view op, std::string_view label, Layout layout, int64_t repeats,
           void (*check)(Trial&, const Details&), const Details& details) {
    const int64_t tokens = std::accumulate(details.lengths.begin(), details.lengths.end(), int64_t{0});
    for (const DType dtype : dtypes) {
      std::string name = fmt::format("{}_{}_{}", op, label, name_of(dtype));
      const uint64_t seed = random_key(0, name);
      const bool is_product = op.starts_with("gated_delta") && dtype == DType::bf16;
      cases.push_back(
          {std::move(name), is_product ? Remedy::unfused_products : Remedy::none, [=](Device& device) {
             Trial trial(device, {dtype, layout, tokens, repeats}, seed);
             check(trial, details);
           }});
    }
  }

  std::vector<DType> dtypes;
  std::vector<Case> cases;
};

void add_quick_recurrences(RecurrentTable& t) {
  using enum Layout;
  using enum ParameterGradients;
  t.convolution("silu", dense, {.channels = 136, .taps = 4, .lengths = {37, 1, 2, 9}, .silu = true});
  t.convolution("odd", misaligned,
                {.channels = 13, .taps = 3, .lengths = {5, 1, 4}, .bias = true, .gradients = accumulated});
  t.convolution("history", dense,
                {.channels = 72, .taps = 4, .lengths = {1, 1, 1}, .silu = true, .history = true});
  t.delta("odd_grouped", misaligned, {.shape = {2, 4, 5, 7}, .lengths = {9, 1, 4}, .gradients = accumulated});
  t.delta("next_token", dense, {.shape = {1, 2, 128, 128}, .lengths = {1, 1}, .fused = true, .state = true});
}

void add_convolutions(RecurrentTable& t) {
  using enum Layout;
  using enum ParameterGradients;
  t.convolution("one_element", dense, {.channels = 1, .taps = 1, .lengths = {1}, .bias = true});
  for (const int64_t taps : {1, 2, 3, 5, 7, 8}) {
    t.convolution(
        fmt::format("taps_{}", taps), strided,
        {.channels = 24, .taps = taps, .lengths = {3, 19, 1, 7, 8}, .silu = taps > 3, .bias = true});
  }
  t.convolution("edges", dense,
                {.channels = 8, .taps = 4, .lengths = {16, 16, 32, 63, 2, 62, 1, 131}, .silu = true});
  t.convolution("long", strided, {.channels = 16, .taps = 8, .lengths = {531, 2}, .gradients = accumulated});
  t.convolution("wide", strided,
                {.channels = 1048, .taps = 4, .lengths = {6, 3}, .silu = true, .bias = true});
  t.convolution("wide_odd", misaligned, {.channels = 531, .taps = 4, .lengths = {7}, .silu = true});
  t.convolution("saturated", dense, {.channels = 40, .taps = 4, .lengths = {9}, .silu = true, .radius = 150});
  for (const ParameterGradients wanted : {first_only, second_only, none}) {
    t.convolution(
        fmt::format("gradients_{}", static_cast<int>(wanted)), dense,
        {.channels = 16, .taps = 4, .lengths = {9, 3}, .silu = true, .bias = true, .gradients = wanted});
  }
  t.convolution("long_history", misaligned,
                {.channels = 21, .taps = 8, .lengths = {3, 1, 9}, .bias = true, .history = true});
  t.convolution("prompt", strided, {.channels = 16, .taps = 3, .lengths = {70, 1, 1}, .history = true});
  t.convolution("repeated", dense, {.channels = 8, .taps = 4, .lengths = {5, 2}, .silu = true, .bias = true},
                6);
}

void add_delta_rules(RecurrentTable& t) {
  using enum Layout;
  using enum ParameterGradients;
  t.delta("one_element", dense, {.shape = {1, 1, 1, 1}, .lengths = {1}});
  t.delta("size_1", dense, {.shape = {1, 2, 1, 1}, .lengths = {35, 2}});
  t.delta("single_tokens", strided, {.shape = {1, 2, 16, 8}, .lengths = {1, 1, 1, 1, 1}});
  t.delta("whole_chunks", dense, {.shape = {1, 1, 16, 16}, .lengths = {64, 32, 16, 16, 128}});
  t.delta("chunk_edges", strided, {.shape = {1, 1, 8, 16}, .lengths = {15, 17, 31, 33, 63, 65, 1, 129}});
  t.delta("groups_of_three", strided, {.shape = {2, 6, 16, 24}, .lengths = {67, 12}, .fused = true});
  t.delta("head_64", dense, {.shape = {1, 2, 64, 64}, .lengths = {3, 66}, .fused = true});
  t.delta("head_64_misaligned", misaligned, {.shape = {1, 1, 64, 64}, .lengths = {35}, .fused = true});
  t.delta("head_128_grouped", dense, {.shape = {1, 2, 128, 128}, .lengths = {11, 1, 5}, .fused = true});
  t.delta("head_256", dense, {.shape = {1, 1, 256, 256}, .lengths = {34}});
  t.delta("wide_keys", strided, {.shape = {1, 1, 255, 3}, .lengths = {67}});
  t.delta("wide_values", misaligned, {.shape = {1, 1, 6, 201}, .lengths = {67}, .fused = true});
  t.delta("96_by_192", dense, {.shape = {1, 1, 96, 192}, .lengths = {37}});
  t.delta("weak_decay", dense, {.shape = {1, 1, 32, 16}, .lengths = {300}, .decay = Decay::weak});
  t.delta("strong_decay", dense, {.shape = {1, 2, 16, 16}, .lengths = {100, 9}, .decay = Decay::strong});
  t.delta("repeated_keys", dense,
          {.shape = {1, 1, 32, 16}, .lengths = {140}, .decay = Decay::weak, .keys = Keys::repeated});
  t.delta("tiny_keys", dense, {.shape = {1, 1, 16, 8}, .lengths = {40}, .keys = Keys::tiny});
  for (const ParameterGradients wanted : {first_only, second_only, none}) {
    t.delta(fmt::format("gradients_{}", static_cast<int>(wanted)), dense,
            {.shape = {1, 2, 8, 8}, .lengths = {5, 3}, .gradients = wanted});
  }
  t.delta("prompt", strided, {.shape = {1, 2, 32, 72}, .lengths = {70, 1, 1}, .fused = true, .state = true});
  t.delta("prompt_of_whole_chunks", dense, {.shape = {1, 1, 16, 16}, .lengths = {64, 35}, .state = true});
  t.delta("next_token_odd", misaligned, {.shape = {2, 4, 5, 71}, .lengths = {1, 1, 3}, .state = true});
  t.delta("repeated", dense, {.shape = {1, 2, 8, 8}, .lengths = {35, 2}, .gradients = accumulated}, 6);
}

// A GPU's tensor cores take heads of 128 in bf16.
void add_tensor_core_delta_rules(RecurrentTable& t, Depth depth) {
  using enum Layout;
  const ops::DeltaShape one{1, 1, 128, 128};
  t.dtypes = {DType::bf16};
  t.delta("head_128", dense, {.shape = one, .lengths = {70, 1, 5}, .fused = true});
  if (depth == Depth::quick) return;
  t.delta("head_128_groups", strided, {.shape = {2, 6, 128, 128}, .lengths = {3, 66}, .fused = true});
  t.delta("head_128_edges", dense, {.shape = one, .lengths = {64, 63, 2, 1, 62, 128}, .decay = Decay::weak});
  t.delta("head_128_strong_decay", dense, {.shape = one, .lengths = {140, 9}, .decay = Decay::strong});
  t.delta("head_128_repeated_keys", dense,
          {.shape = one, .lengths = {140}, .decay = Decay::weak, .keys = Keys::repeated});
  t.delta("head_128_tiny_keys", dense, {.shape = one, .lengths = {40}, .keys = Keys::tiny});
  t.delta("head_128_misaligned", misaligned, {.shape = one, .lengths = {9}});
  // Long enough to be walked in parts, which meet inside a chunk.
  t.delta("head_128_segments", dense, {.shape = one, .lengths = {150, 1, 60}, .decay = Decay::weak}, 5);
}

// Heads and channels are those of Qwen3.5.
void add_large_recurrences(RecurrentTable& t) {
  using enum Layout;
  t.convolution("qwen", dense, {.channels = 8192, .taps = 4, .lengths = {300, 1, 211}, .silu = true}, 32);
  t.convolution("past_2_31", dense, {.channels = 8192, .taps = 4, .lengths = {61}, .silu = true}, 4400);
  t.delta("qwen", dense, {.shape = {16, 32, 128, 128}, .lengths = {130, 1, 70}, .fused = true}, 80);
  t.delta("2048", dense, {.shape = {1, 2, 128, 128}, .lengths = {2048, 3}, .decay = Decay::weak}, 4);
  t.delta("qwen_prompt", dense,
          {.shape = {16, 32, 128, 128}, .lengths = {150, 1}, .fused = true, .state = true});
  // Small values keep the states, which a back end may store for each chunk, within memory.
  t.delta("past_2_31", dense, {.shape = {32, 32, 128, 8}, .lengths = {67}, .fused = true}, 3900);
}

}  // namespace

std::vector<Case> recurrent_cases(Depth depth) {
  RecurrentTable table{{DType::f32, DType::bf16}};
  if (depth == Depth::large) {
    table.dtypes = {DType::bf16};
    add_large_recurrences(table);
  } else {
    add_quick_recurrences(table);
  }
  if (depth == Depth::full) {
    add_convolutions(table);
    add_delta_rules(table);
  }
  if (depth != Depth::large) add_tensor_core_delta_rules(table, depth);
  return std::move(table.cases);
}

}  // namespace strata::conformance
