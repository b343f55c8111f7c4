#include "core/ops.h"

#include <iterator>

namespace strata {

std::string_view name_of(const Op& op) {
  constexpr std::string_view names[] = {"linear",
                                        "linear_backward_input",
                                        "linear_backward_weights",
                                        "norm",
                                        "norm_backward",
                                        "rope",
                                        "attention",
                                        "attention_backward",
                                        "activation",
                                        "activation_backward",
                                        "embedding",
                                        "embedding_backward",
                                        "cross_entropy",
                                        "softmax_part",
                                        "cross_entropy_part",
                                        "sum",
                                        "adamw",
                                        "convert",
                                        "add",
                                        "zero",
                                        "scale",
                                        "cached_attention",
                                        "lora_shrink",
                                        "lora_expand",
                                        "soft_cap",
                                        "convolution",
                                        "convolution_backward",
                                        "gated_delta",
                                        "gated_delta_backward",
                                        "route",
                                        "route_backward",
                                        "balance",
                                        "sort_routes",
                                        "grouped_linear",
                                        "grouped_linear_backward_weights",
                                        "expert_activation",
                                        "expert_activation_backward",
                                        "combine_routes",
                                        "scale_rows",
                                        "repeat_heads",
                                        "row_maxima",
                                        "fp8_cast",
                                        "fp8_product",
                                        "sum_columns",
                                        "compress",
                                        "sum_compressed"};
  static_assert(std::size(names) == std::variant_size_v<Op>);
  return names[op.index()];
}

}  // namespace strata
