#include "data/selection.h"

#include <algorithm>
#include <cmath>

#include "data/permutation.h"

namespace strata::data {

Selection::Selection(const TokenCounts& counts, int64_t sequence_length, Split split, bool drops_long_rows)
    : documents_(counts.documents),
      sequence_length_(sequence_length),
      split_(split),
      drops_long_rows_(drops_long_rows) {
  constexpr double kFewDocuments = 10;
  const double share = split.held_out * static_cast<double>(documents_);
  if (share > 0 && (counts.texts < documents_ || share >= kFewDocuments))
    held_out_documents_ = std::max<int64_t>(1, std::llround(share));
}

Selection::Choice Selection::choose(int64_t index, DocumentExtent document) const {
  if (held_out_documents_ > 0) {
    // Not by the job's seed, so that runs with different seeds are measured on the same documents.
    const bool is_held_out = permute(index, documents_, random_key(0, "held out")) < held_out_documents_;
    if (is_held_out != split_.takes_held_out) return {Fate::other_side, {}};
  } else if (split_.held_out > 0) {
    const int64_t end = std::llround(split_.held_out * static_cast<double>(document.length));
    if (split_.takes_held_out) document.first_token += document.length - end;
    document.length = split_.takes_held_out ? end : document.length - end;
    document.targets = std::max<int64_t>(document.length - 1, 0);
  }
  if (document.kind != DocumentKind::conversation) return {Fate::kept, document};
  if (document.targets == 0 || document.first_target >= sequence_length_) return {Fate::dropped, {}};
  if (document.length <= sequence_length_) return {Fate::kept, document};
  if (drops_long_rows_) return {Fate::dropped, {}};
  document.length = sequence_length_;
  return {Fate::truncated, document};
}

}  // namespace strata::data
