#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/manifest.h"
#include "data/blend.h"
#include "data/source_order.h"

namespace strata::engine {

// Which sample of which source stands at each position of a run. Each source has a position of its own, which
// it keeps when the run goes on with other weights, lengths or sources.
class SampleOrder {
 public:
  struct Source {
    std::string fingerprint;
    const data::Sampler* sampler;  // outlives the order
  };

  // From the start of every source. Without `shares`, each counts by its size. Keeps a reference to
  // `reporter`.
  SampleOrder(std::vector<Source> sources, const std::vector<double>& shares, Reporter& reporter);

  // What a checkpoint needs, to go on from any position.
  const checkpoint::DataOrder& record() const { return record_; }

  const checkpoint::DataOrder& from_the_start() const { return fresh_; }

  // Whether that run had these sources, cut, shuffled and weighted as they are here.
  bool is_same_as(const checkpoint::DataOrder& earlier) const;

  // Positions from this one on follow what that run had read before it.
  void go_on_from(const checkpoint::DataOrder& earlier, int64_t position);

  void read(int64_t position, Sequence& sequence) const;

  // Of the sources that are or were read.
  int64_t sequences_per_epoch() const { return sequences_per_epoch_; }
  double share_of(size_t source) const;  // of the sequences

  // How far the run has come before this position, in today's sequences: in each source, and in all.
  std::vector<double> progress_of_sources(int64_t position) const;
  double progress(int64_t position) const;
  double epochs(int64_t position) const {
    return progress(position) / static_cast<double>(sequences_per_epoch_);
  }

 private:
  void carry_positions_over(const checkpoint::DataOrder& earlier, int64_t position);
  void finish_epoch_first();
  void follow_record();
  void deal_by_record();

  std::vector<Source> sources_;
  bool is_weighted_;
  Reporter& reporter_;
  checkpoint::DataOrder fresh_, record_;
  int64_t sequences_per_epoch_ = 0;
  std::deque<data::SourceOrder> orders_;
  std::optional<data::Blend> opening_, blend_;
  int64_t opening_length_ = 0;
};

}  // namespace strata::engine
