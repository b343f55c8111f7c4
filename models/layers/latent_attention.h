#pragma once

#include <optional>

#include "models/layers/attention_heads.h"
#include "models/layers/linear.h"
#include "models/layers/norm.h"
#include "models/layers/rope.h"
#include "models/layers/sublayer.h"

namespace strata::models {

// The attention of LatentAttentionSpec over this rank's heads. Here a head's query and key have their rotated
// part first, where ops::Rope looks for it. Tensor-parallel ranks each make a part of the latent vectors, and
// then put them together.
class LatentAttention final : public Sublayer {
 public:
  LatentAttention(const LatentAttentionSpec& spec, const BlockParts& parts);

  double flops_per_token(int64_t sequence_length) const override;
  int64_t cache_bytes(const BatchShape& shape) const override { return key_cache_bytes(shape_, shape); }

  void forward(const UnitContext& context, ConstTensor x, ConstTensor residual, Tensor y) const override;
  void restore_cheap(const UnitContext& context) const override;
  void backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const override;
  void backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const override;

 private:
  // raised = up(norm(some columns of the latents))
  struct Expansion {
    Expansion(const NormSpec& norm_spec, Range of_latents, Linear product, const BlockParts& parts);

    void normalise(const UnitContext& context, ConstTensor latents) const;
    void backward_input(const UnitContext& context, ConstTensor latents, Tensor d_latents) const;

    Range columns;
    Norm norm;
    Linear up;
    Activation normed, d_normed, raised, d_raised;
  };

  // The rank's part of a section of the latents.
  struct Part {
    Range of_projected, of_latents;
  };

  Tensor queries(const UnitContext& context) const;
  Tensor shared_key(Tensor latents) const { return latents.slice_columns(keys_.columns.end(), rotated_); }
  void rotate(const UnitContext& context, Tensor q, Tensor shared, bool backward) const;
  ops::Attention attention_op(const UnitContext& context) const;
  void attend(const UnitContext& context) const;  // from keys_.raised to mixed_

  ops::AttentionShape shape_;
  int64_t rotated_, plain_;
  Rope query_rope_, key_rope_;
  bool pairs_neighbours_;
  Linear in_;
  std::optional<Expansion> queries_;
  Expansion keys_;
  Linear out_;
  Activation projected_, d_projected_;  // [T, the rank's outputs of in_]
  Activation latents_, d_latents_;      // [T, all latents]; with one rank, the two above
  std::vector<Part> parts_;             // none with one rank
  Activation k_, dk_, v_, dv_;          // [T, heads * their size]
  Activation mixed_, d_mixed_, log_sum_exp_;
};

}  // namespace strata::models
