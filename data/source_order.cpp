#include "data/source_order.h"

#include <unistd.h>

#include <algorithm>
#include <vector>

#include "core/file.h"
#include "core/random.h"

namespace strata::data {
namespace {

// What a sampler has not yet read of an epoch, as a dataset. The tokens stay in `source`.
class UnreadTokens final : public TokenStore {
 public:
  UnreadTokens(const TokenStore& source, const Sampler& sampler, int64_t sample_number,
               const std::filesystem::path& scratch_folder)
      : source_(source) {
    std::error_code reported_below;
    std::filesystem::create_directories(scratch_folder, reported_below);
    File out = File::create(scratch_folder / ("unread-" + random_name()));
    index_ = File::open(out.path());
    ::unlink(out.path().c_str());

    std::vector<DocumentExtent> block;
    const auto flush = [&] {
      out.write(block.data(), std::ssize(block) * kExtentSize);
      block.clear();
    };
    sampler.for_each_unread(sample_number, [&](const DocumentExtent& stretch) {
      ++counts_.documents;
      counts_.tokens += stretch.length;
      block.push_back(stretch);
      if (block.size() == kBlockExtents) flush();
    });
    flush();
  }

  void read_extents(int64_t first_document, std::span<DocumentExtent> into) const override {
    index_->read_at(first_document * kExtentSize, into.data(), std::ssize(into) * kExtentSize);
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
  static constexpr size_t kBlockExtents = 4096;
  static constexpr int64_t kExtentSize = sizeof(DocumentExtent);

  const TokenStore& source_;
  std::optional<File> index_;
};

}  // namespace

SourceOrder::SourceOrder(const Sampler& sampler, std::span<const Phase> earlier,
                         const std::filesystem::path& scratch_folder)
    : whole_(sampler) {
  for (size_t i = 0; i < earlier.size(); ++i) {
    const int64_t read = earlier[i].sequences;
    std::unique_ptr<TokenStore> unread;
    if (read < rest_sequences()) {
      unread = std::make_unique<UnreadTokens>(sampler.store(), *rest_, read, scratch_folder);
    } else {
      const Sampler then(sampler.store(), earlier[i].options);
      const int64_t size = std::max<int64_t>(then.sequences_per_epoch(), 1);
      const int64_t number = first_whole_epoch_ * size + read - rest_sequences();
      if (number % size != 0)
        unread = std::make_unique<UnreadTokens>(sampler.store(), then, number, scratch_folder);
      first_whole_epoch_ = (number + size - 1) / size;
    }
    rest_.reset();
    unread_ = std::move(unread);
    if (!unread_) continue;
    SamplerOptions next = i + 1 < earlier.size() ? earlier[i + 1].options : sampler.options();
    next.split = {};  // the held-out part is gone already
    next.seed = random_bits(random_key(next.seed, "rest of the epoch"), i);
    rest_.emplace(*unread_, next);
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
