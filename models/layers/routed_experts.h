#pragma once

#include <functional>

#include "models/layers/expert_linear.h"
#include "models/layers/router.h"
#include "models/layers/token_exchange.h"

namespace strata::models {

// Takes each token through the experts that a router chose, and sums their weighted results. Each call is for
// one piece, as in Sublayer::Experts. A result is this tensor-parallel rank's part of a sum.
//
// A rank that has only some of the experts may get any number of rows. It works through them in *rounds* of
// twice what an even router would give it, as many as the worst router could fill. The first round keeps its
// activations, and the others, which are nearly always empty, compute theirs again.
class RoutedExperts {
 public:
  RoutedExperts(const ExpertsSpec& spec, int64_t layer, const BlockParts& parts);

  int pieces() const { return held_.pieces; }
  bool is_last(const UnitContext& context) const { return context.piece == held_.pieces - 1; }
  double flops_per_token() const { return even_rows_ * (up_.flops_per_row() + down_.flops_per_row()); }
  double frozen_flops_per_token() const {
    return even_rows_ * (up_.frozen_flops_per_row() + down_.frozen_flops_per_row());
  }

  // With an empty `y`, only restores what the backward pass needs.
  void forward(const UnitContext& context, const Router& router, ConstTensor x, Tensor y) const;
  void restore_cheap(const UnitContext& context, ConstTensor x) const;

  // Takes the gradients of the experts too, and fills Router::d_weights.
  void backward(const UnitContext& context, const Router& router, ConstTensor x, ConstTensor dy,
                Tensor dx) const;

 private:
  using Round = ExpertLinear::Round;

  ops::SortRoutes sorting(const UnitContext& context, const Router& router, int chunk) const;
  void for_each_round(const UnitContext& context, const ops::SortRoutes& sorted, int chunk, Stream& stream,
                      const std::function<void(const Round&, Tensor raised)>& work) const;
  Tensor rows_in(const UnitContext& context, const Activation& room, int64_t columns, int chunk = 0) const;

  HeldExperts held_;
  TokenExchange exchange_;
  ExpertLinear up_, down_;
  ops::ExpertCurve curve_;
  int64_t width_, hidden_width_, chosen_;
  Range places_;  // among Model::expert_places

  // For each token of one replica.
  double even_rows_;
  int64_t round_rows_;

  Activation all_x_, all_dy_, all_experts_, all_weights_, all_d_weights_;   // of all replicas' tokens
  Activation all_results_;                                                  // y, or dx
  Activation offsets_, routes_, rows_;                                      // of each chunk
  Activation kept_raised_;                                                  // likewise
  Activation raised_, d_raised_, activated_, results_, narrow_, d_narrow_;  // of one round
};

}  // namespace strata::models
