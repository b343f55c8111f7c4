#pragma once

// How tokens reach the replicas that have their experts, and how the results come back.
//
// NCCL must know a message's size on the host, and any token may choose any replica's experts. So each
// replica sends every other all its tokens, once however many experts they chose there, and the results are
// summed on their way back. That is an all-gather and a reduce-scatter, which take the same time whatever the
// router does. On GPUs it goes in *chunks*, each of which travels while the experts work on another.

#include <functional>

#include "models/unit.h"

namespace strata::models {

class TokenExchange {
 public:
  TokenExchange(int replicas, int replica, bool overlaps)
      : replicas_(replicas), replica_(replica), chunks_(overlaps && replicas > 1 ? kChunks : 1) {}

  int replicas() const { return replicas_; }
  int chunks() const { return chunks_; }
  int64_t own_tokens(const UnitContext& context) const { return context.batch.exchanged_tokens() / chunks_; }

  // Room for a matrix with a row for each token of all replicas. One replica needs none.
  Activation declare(Region region, int64_t columns, Values values, ActivationLayout& layout) const {
    return layout.declare(region, replicas_ > 1 ? replicas_ * columns : 0, values);
  }

  // A chunk of such a matrix, which has its tokens of one replica after another. With one replica it is
  // `own`.
  template <typename View>
  View all(const UnitContext& context, int chunk, const Activation& room, View own) const {
    if (replicas_ == 1) return own;
    return chunk_of(context, chunk, room, own);
  }

  // `own` may lack the last of Batch::exchanged_tokens, which then have no routes.
  void send(const UnitContext& context, int chunk, ConstTensor own, const Activation& room) const;
  void sum_back(const UnitContext& context, int chunk, const Activation& room, Tensor own) const;

  // Calls `work` for each chunk, after `before` and ahead of `after`. Those two communicate, and either may
  // be empty.
  void for_each_chunk(const UnitContext& context, const std::function<void(int chunk)>& before,
                      const std::function<void(int chunk, Stream&)>& work,
                      const std::function<void(int chunk)>& after) const;

 private:
  // The first chunk's way there and the last one's way back are not hidden. More would leave each expert too
  // few rows for a fast product.
  static constexpr int kChunks = 4;

  Tensor chunk_of(const UnitContext& context, int chunk, const Activation& room, ConstTensor own) const;

  int replicas_, replica_, chunks_;
};

}  // namespace strata::models
