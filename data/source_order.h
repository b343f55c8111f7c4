#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "data/sampler.h"

namespace strata::data {

// The samples of one source, in a run that may have read it with other options before. After such a change,
// what the epoch had left is packed and shuffled anew, so that no token is repeated or skipped. Whole epochs
// follow.
class SourceOrder {
 public:
  // A part of the run, in which the options stayed the same.
  struct Phase {
    SamplerOptions options;
    int64_t sequences = 0;  // that were read
  };

  // Keeps a reference to `sampler`, which has today's options.
  SourceOrder(const Sampler& sampler, std::span<const Phase> earlier, Reporter& reporter);

  // Numbers count from the last change of options.
  void read(int64_t number, Sequence& sequence) const;

  // How far the run has come through the source before this sample, counted in today's sequences.
  double progress(int64_t number) const;

  // Never 0: at the end of an epoch, it is all of the next.
  int64_t left_in_epoch(int64_t number) const;

 private:
  int64_t rest_sequences() const { return rest_ != nullptr ? rest_->sequences_per_epoch() : 0; }

  const Sampler& whole_;
  // Each of these is made of the ones before, so all stay, in case an index must be made again.
  std::vector<std::unique_ptr<TokenStore>> unread_;
  std::deque<Sampler> samplers_;
  const Sampler* rest_ = nullptr;  // of the epoch in which the options last changed
  int64_t first_whole_epoch_ = 0;
};

}  // namespace strata::data
