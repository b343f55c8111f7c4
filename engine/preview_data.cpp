#include <algorithm>
#include <map>

#include "engine/commands.h"
#include "engine/setup/defaults.h"

namespace strata::engine {
namespace {

using Fate = data::Selection::Fate;

DataPreview::Row read_row(const data::TokenStore& store, const data::DocumentExtent& whole,
                          const data::Selection::Choice& choice, const data::Tokenizer* tokenizer,
                          DataPreview::Extent extent) {
  const data::DocumentExtent& source = choice.fate == Fate::dropped ? whole : choice.extent;
  const bool is_kept_conversation =
      source.kind == data::DocumentKind::conversation && choice.fate != Fate::dropped;
  const int64_t start =
      is_kept_conversation ? source.length : std::min(source.length, DataPreview::kStartTokens);
  const int64_t length =
      extent == DataPreview::Extent::whole && choice.fate != Fate::dropped ? source.length : start;
  DataPreview::Row row{.fate = choice.fate,
                       .document = {std::vector<int32_t>(length), std::vector<int32_t>(length)},
                       .tokens = choice.fate == Fate::kept ? source.length : whole.length,
                       .kept_tokens = choice.extent.length,
                       .targets = choice.extent.targets};
  std::vector<int32_t>& labels = row.document.labels;
  store.read_ids(source, 0, row.document.input_ids);
  store.read_labels(source, 0, labels);
  if (choice.fate == Fate::dropped) labels.assign(length, data::kIgnoredLabel);
  if (choice.fate == Fate::truncated)
    row.targets = length - 1 - std::count(labels.begin() + 1, labels.end(), data::kIgnoredLabel);
  for (int64_t i = 0; i < start && tokenizer != nullptr; ++i)
    row.pieces.push_back(tokenizer->decode({&row.document.input_ids[i], 1}));
  return row;
}

DataPreview::Lengths summarize(const std::map<int64_t, int64_t>& documents_by_length, int64_t documents) {
  const auto at = [&](int64_t percent) {
    auto entry = documents_by_length.begin();
    for (int64_t seen = entry->second; seen * 100 < documents * percent; seen += entry->second) ++entry;
    return entry->first;
  };
  return {at(0), at(50), at(95), at(100)};
}

DataPreview::Source preview_source(const Samples::Source& source, int64_t rows,
                                   const data::Tokenizer* tokenizer, DataPreview::Extent extent) {
  constexpr size_t kMostNamed = 5;
  const data::TokenStore& store = source.dataset.store();
  DataPreview::Source preview{.path = source.path,
                              .documents = store.counts().documents,
                              .sequences = source.sampler.sequences_per_epoch(),
                              .epoch = source.sampler.counts(),
                              .tally = store.tally()};
  std::map<int64_t, int64_t> documents_by_length;
  data::ExtentCursor cursor(store);
  for (int64_t index = 0, kept = 0, dropped = 0; index < preview.documents; ++index) {
    const data::DocumentExtent& document = cursor.at(index);
    const data::Selection::Choice choice = source.sampler.selection().choose(index, document);
    ++documents_by_length[document.length];
    preview.held_out += choice.fate == Fate::other_side ? 1 : 0;
    const bool is_dropped = choice.fate == Fate::dropped;
    std::vector<int64_t>& named = is_dropped ? preview.first_dropped : preview.first_truncated;
    if ((is_dropped || choice.fate == Fate::truncated) && named.size() < kMostNamed)
      named.push_back(index + 1);
    if (kept == rows || (is_dropped ? dropped == rows : choice.extent.length == 0)) continue;
    ++(is_dropped ? dropped : kept);
    preview.rows.push_back(read_row(store, document, choice, tokenizer, extent));
    preview.rows.back().number = index + 1;
  }
  preview.lengths = summarize(documents_by_length, preview.documents);
  return preview;
}

}  // namespace

DataPreview preview_data(const Job& job, int64_t rows, const Environment& environment, Reporter& reporter,
                         DataPreview::Extent extent) {
  validate(job, job::JobUse::show_data);
  ModelInputs inputs(job, environment, reporter);
  Ranks alone(nullptr, reporter);
  SettledJob settled(job, job::JobUse::show_data, inputs, environment, alone);
  const Samples samples(settled.job, Samples::Part::train, settled.datasets, reporter);
  DataPreview preview{.sequence_length = resolve_sequence_length(settled.job, inputs.model(), reporter)};
  for (const Samples::Source& source : samples.sources()) {
    preview.sources.push_back(preview_source(source, rows, inputs.tokenizer(), extent));
    preview.sources.back().share = samples.order().share_of(preview.sources.size() - 1);
  }
  return preview;
}

}  // namespace strata::engine
