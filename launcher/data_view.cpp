#include "launcher/data_view.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/text.h"
#include "launcher/terminal_text.h"

namespace strata {
namespace {

// Nothing comes before a document's first token to predict it from.
bool is_trained(const Document& document, size_t position) {
  return position > 0 && document.labels[position] >= 0;
}

std::string mark_trained_tokens(const DataPreview::Row& row) {
  const std::vector<int32_t>& ids = row.document.input_ids;
  const size_t shown = std::min<size_t>(ids.size(), DataPreview::kStartTokens);
  const std::string_view gap = row.pieces.empty() ? " " : "";
  std::string text;
  for (size_t position = 0; position < shown;) {
    const bool trained = is_trained(row.document, position);
    if (position > 0) text += gap;
    std::string run;
    for (; position < shown && is_trained(row.document, position) == trained; ++position) {
      if (!run.empty()) run += gap;
      const std::string piece = row.pieces.empty() ? std::to_string(ids[position]) : row.pieces[position];
      run += piece.empty() ? fmt::format("<{}>", ids[position]) : piece;
    }
    text += trained ? "⟦" + neutralize_line(run) + "⟧" : neutralize_line(run);
  }
  const int64_t rest = row.size.tokens - static_cast<int64_t>(shown);
  return rest > 0 ? fmt::format("{} and {} more tokens", text, rest) : text;
}

}  // namespace

std::string preview_as_text(const DataPreview& preview) {
  std::string text;
  for (size_t index = 0; index < preview.rows.size(); ++index) {
    const DataPreview::Row& row = preview.rows[index];
    const auto [tokens, trained] = row.size;
    text += fmt::format("document {}: {} token{}, {} ⟦trained⟧\n  {}\n\n", index + 1, tokens,
                        tokens == 1 ? "" : "s", trained, mark_trained_tokens(row));
  }
  return text + fmt::format("in all: {}, {} tokens, {} trained, {} an epoch\n",
                            count_of(preview.documents, "document"), preview.tokens, preview.target_tokens,
                            count_of(preview.sequences_per_epoch, "sequence"));
}

// Written directly: it holds only integers, and a document may have millions.
std::string preview_as_json(const DataPreview& preview) {
  std::string rows;
  for (const DataPreview::Row& row : preview.rows) {
    rows += fmt::format(R"({}{{"input_ids":[{}],"labels":[{}]}})", rows.empty() ? "" : ",",
                        fmt::join(row.document.input_ids, ","), fmt::join(row.document.labels, ","));
  }
  return fmt::format(
      R"({{"rows":[{}],"documents":{},"tokens":{},"target_tokens":{},"sequences_per_epoch":{}}})"
      "\n",
      rows, preview.documents, preview.tokens, preview.target_tokens, preview.sequences_per_epoch);
}

}  // namespace strata
