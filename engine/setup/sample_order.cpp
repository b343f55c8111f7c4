#include "engine/setup/sample_order.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "core/error.h"

namespace strata::engine {
namespace {

using checkpoint::DataOrder;

DataOrder::Phase phase_of(const data::SamplerOptions& options) {
  return {options.sequence_length, options.packing, options.shuffle, options.drops_long_rows,
          options.shuffle ? options.seed : 0};
}

bool reads_alike(const DataOrder::Phase& a, const DataOrder::Phase& b) {
  return std::tie(a.sequence_length, a.packing, a.shuffle, a.drops_long_rows, a.seed) ==
         std::tie(b.sequence_length, b.packing, b.shuffle, b.drops_long_rows, b.seed);
}

// A source that has been turned off still counts, or the epochs that are done would jump.
bool is_in_epoch(const DataOrder::Source& source) {
  return source.weight > 0 ||
         std::ranges::any_of(source.phases, [](const auto& phase) { return phase.sequences > 0; });
}

std::vector<int64_t> weights_in(const DataOrder& order, int64_t DataOrder::Source::*kind) {
  std::vector<int64_t> weights(order.sources.size());
  std::ranges::transform(order.sources, weights.begin(), kind);
  return weights;
}

int64_t sum_of(const std::vector<int64_t>& counts) {
  return std::accumulate(counts.begin(), counts.end(), int64_t{0});
}

// The sequences that each source has given in its last phase, before this position.
std::vector<int64_t> counts_before(const DataOrder& order, int64_t position) {
  const std::vector<int64_t> opening = weights_in(order, &DataOrder::Source::opening_weight);
  const int64_t samples = position - order.first_position, past_opening = samples - sum_of(opening);
  std::vector<int64_t> counts =
      past_opening < 0 ? data::Blend(opening).counts(samples)
                       : data::Blend(weights_in(order, &DataOrder::Source::weight)).counts(past_opening);
  for (size_t i = 0; i < counts.size(); ++i)
    counts[i] += order.sources[i].phases.back().sequences + (past_opening < 0 ? 0 : opening[i]);
  return counts;
}

}  // namespace

SampleOrder::SampleOrder(std::vector<Source> sources, const std::vector<double>& shares, Reporter& reporter)
    : sources_(std::move(sources)), is_weighted_(!shares.empty()), reporter_(reporter) {
  const std::vector<int64_t> weights =
      is_weighted_ ? data::Blend::of_shares(shares).weights() : std::vector<int64_t>();
  for (size_t i = 0; i < sources_.size(); ++i) {
    const data::Sampler& sampler = *sources_[i].sampler;
    const int64_t weight = is_weighted_ ? weights[i] : sampler.sequences_per_epoch();
    fresh_.sources.push_back(
        {.fingerprint = sources_[i].fingerprint, .weight = weight, .phases = {phase_of(sampler.options())}});
  }
  record_ = fresh_;
  follow_record();
}

bool SampleOrder::is_same_as(const DataOrder& earlier) const {
  if (earlier.sources.size() < sources_.size()) return false;
  for (size_t i = 0; i < earlier.sources.size(); ++i) {
    const DataOrder::Source& then = earlier.sources[i];
    if (then.weight != (i < sources_.size() ? fresh_.sources[i].weight : 0)) return false;
    if (i < sources_.size() && (then.fingerprint != sources_[i].fingerprint ||
                                !reads_alike(then.phases.back(), fresh_.sources[i].phases.back())))
      return false;
  }
  return true;
}

void SampleOrder::go_on_from(const DataOrder& earlier, int64_t position) {
  if (is_same_as(earlier)) {
    record_ = earlier;
    return follow_record();
  }
  carry_positions_over(earlier, position);
  follow_record();
  if (!is_weighted_) finish_epoch_first();
}

// A source that has left the job stays in the record, in case it comes back.
void SampleOrder::carry_positions_over(const DataOrder& earlier, int64_t position) {
  std::vector<DataOrder::Source> unmatched = earlier.sources;
  const std::vector<int64_t> counts =
      unmatched.empty() ? std::vector<int64_t>() : counts_before(earlier, position);
  for (size_t i = 0; i < unmatched.size(); ++i) {
    unmatched[i].phases.back().sequences = counts[i];
    unmatched[i].weight = unmatched[i].opening_weight = 0;
  }
  record_ = {position, fresh_.sources};
  for (DataOrder::Source& source : record_.sources) {
    const auto then = std::ranges::find(unmatched, source.fingerprint, &DataOrder::Source::fingerprint);
    if (then == unmatched.end()) continue;
    if (!reads_alike(then->phases.back(), source.phases.back())) then->phases.push_back(source.phases.back());
    source.phases = then->phases;
    unmatched.erase(then);
  }
  record_.sources.insert(record_.sources.end(), unmatched.begin(), unmatched.end());
}

// Sources without weights are as if joined, so an epoch must end for all of them at once. One that has just
// ended its own waits for the others.
void SampleOrder::finish_epoch_first() {
  const std::vector<double> progress = progress_of_sources(record_.first_position);
  const auto size_of_source = [&](size_t i) {
    return static_cast<double>(sources_[i].sampler->sequences_per_epoch());
  };
  double read = 0, size = 0;
  for (size_t i = 0; i < sources_.size(); ++i) {
    read += progress[i];
    if (progress[i] > 0) size += size_of_source(i);
  }
  for (size_t i = 0; i < sources_.size(); ++i) {
    const double epochs = progress[i] / size_of_source(i);
    const bool waits = epochs == std::floor(epochs) && epochs * size > read;
    DataOrder::Source& source = record_.sources[i];
    source.opening_weight = waits ? 0 : orders_[i].left_in_epoch(source.phases.back().sequences);
  }
  deal_by_record();
}

void SampleOrder::follow_record() {
  orders_.clear();
  sequences_per_epoch_ = 0;
  for (size_t i = 0; i < sources_.size(); ++i) {
    const data::Sampler& sampler = *sources_[i].sampler;
    std::vector<data::SourceOrder::Phase> earlier;
    for (const DataOrder::Phase& phase : record_.sources[i].phases) {
      earlier.push_back({{phase.sequence_length, phase.shuffle, phase.packing, phase.seed,
                          sampler.options().split, phase.drops_long_rows},
                         phase.sequences});
    }
    earlier.pop_back();
    if (is_in_epoch(record_.sources[i])) sequences_per_epoch_ += sampler.sequences_per_epoch();
    orders_.emplace_back(sampler, earlier, reporter_);
  }
  deal_by_record();
}

void SampleOrder::deal_by_record() {
  const std::vector<int64_t> opening = weights_in(record_, &DataOrder::Source::opening_weight);
  opening_length_ = sum_of(opening);
  if (opening_length_ > 0) opening_.emplace(opening);
  blend_.emplace(weights_in(record_, &DataOrder::Source::weight));
}

void SampleOrder::read(int64_t position, Sequence& sequence) const {
  const int64_t sample = position - record_.first_position;
  STRATA_CHECK(sample >= 0);
  const bool is_opening = sample < opening_length_;
  const data::Blend::Pick pick = is_opening ? opening_->pick(sample) : blend_->pick(sample - opening_length_);
  const DataOrder::Source& source = record_.sources[pick.source];
  orders_.at(pick.source)
      .read(source.phases.back().sequences + (is_opening ? 0 : source.opening_weight) + pick.number,
            sequence);
}

double SampleOrder::share_of(size_t source) const {
  return static_cast<double>(record_.sources[source].weight) / static_cast<double>(sum_of(blend_->weights()));
}

std::vector<double> SampleOrder::progress_of_sources(int64_t position) const {
  const std::vector<int64_t> counts = counts_before(record_, position);
  std::vector<double> progress(sources_.size());
  for (size_t i = 0; i < sources_.size(); ++i) progress[i] = orders_[i].progress(counts[i]);
  return progress;
}

double SampleOrder::progress(int64_t position) const {
  const std::vector<double> each = progress_of_sources(position);
  double all = 0;
  for (size_t i = 0; i < each.size(); ++i) all += is_in_epoch(record_.sources[i]) ? each[i] : 0;
  return all;
}

}  // namespace strata::engine
