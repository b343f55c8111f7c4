#include "data/source_order.h"

#include <algorithm>

#include "core/random.h"

namespace strata::data {
namespace {

// What a sampler has not yet read of an epoch, as a dataset. The tokens stay in `source`.
class UnreadTokens final : public TokenStore {
 public:
  // Keeps references to the first two.
  UnreadTokens(const TokenStore& source, const Sampler& sampler, int64_t sample_number, Reporter& reporter)
      : source_(source),
        index_(
            sampler.store(), fmt::format("unread {} {}", sampler.identity(), sample_number), kTables,
            [&sampler, sample_number](const Index::Append& append) {
              int64_t tokens = 0;
              sampler.for_each_unread(sample_number, [&](const DocumentExtent& stretch) {
                tokens += stretch.length;
                append(kExtents, bytes_of<DocumentExtent>({&stretch, 1}));
              });
              append(kTokens, bytes_of<int64_t>({&tokens, 1}));
            },
            reporter) {
    counts_.documents = index_.count<DocumentExtent>(kExtents);
    counts_.tokens = index_.at<int64_t>(kTokens, 0);
    origin_ = source.origin();
    origin_.identity = index_.identity();
  }

  void read_extents(int64_t first_document, std::span<DocumentExtent> into) const override {
    index_.read(kExtents, first_document, into);
  }
  void read_ids(const DocumentExtent& document, int64_t from, std::span<int32_t> into) const override {
    source_.read_ids(document, from, into);
  }
  void read_labels(const DocumentExtent& document, int64_t from, std::span<int32_t> into) const override {
    DocumentExtent with_next = document;  // a stretch's last target may lie just past it
    with_next.length = std::max(document.length, from + std::ssize(into));
    source_.read_labels(with_next, from, into);
  }

 private:
  enum Table : uint8_t { kExtents, kTokens, kTables };

  const TokenStore& source_;
  Index index_;
};

}  // namespace

SourceOrder::SourceOrder(const Sampler& sampler, std::span<const Phase> earlier, Reporter& reporter)
    : whole_(sampler) {
  for (size_t i = 0; i < earlier.size(); ++i) {
    const int64_t read = earlier[i].sequences;
    std::unique_ptr<TokenStore> unread;
    if (read < rest_sequences()) {
      unread = std::make_unique<UnreadTokens>(sampler.store(), *rest_, read, reporter);
    } else {
      const Sampler& then = samplers_.emplace_back(sampler.store(), earlier[i].options, &reporter);
      const int64_t size = std::max<int64_t>(then.sequences_per_epoch(), 1);
      const int64_t number = first_whole_epoch_ * size + read - rest_sequences();
      if (number % size != 0)
        unread = std::make_unique<UnreadTokens>(sampler.store(), then, number, reporter);
      first_whole_epoch_ = (number + size - 1) / size;
    }
    rest_ = nullptr;
    if (!unread) continue;
    SamplerOptions next = i + 1 < earlier.size() ? earlier[i + 1].options : sampler.options();
    next.split = {};  // the held-out part is gone already
    next.seed = random_bits(random_key(next.seed, "rest of the epoch"), i);
    rest_ = &samplers_.emplace_back(*unread_.emplace_back(std::move(unread)), next, &reporter);
  }
}

void SourceOrder::read(int64_t number, Sequence& sequence) const {
  if (number < rest_sequences()) return rest_->read(number, sequence);
  whole_.read(first_whole_epoch_ * whole_.sequences_per_epoch() + number - rest_sequences(), sequence);
}

double SourceOrder::progress(int64_t number) const {
  const auto size = static_cast<double>(whole_.sequences_per_epoch());
  const double epoch_end = static_cast<double>(first_whole_epoch_) * size;
  const auto past_rest = static_cast<double>(number - rest_sequences());
  if (past_rest >= 0) return epoch_end + past_rest;
  const double rest_share = std::min(
      1.0, static_cast<double>(rest_->counts().tokens) / static_cast<double>(whole_.counts().tokens));
  return epoch_end + past_rest / static_cast<double>(rest_sequences()) * rest_share * size;
}

int64_t SourceOrder::left_in_epoch(int64_t number) const {
  if (number < rest_sequences()) return rest_sequences() - number;
  return whole_.sequences_per_epoch() - (number - rest_sequences()) % whole_.sequences_per_epoch();
}

}  // namespace strata::data
