#include <algorithm>

#include "engine/commands.h"
#include "engine/setup/inputs.h"

namespace strata {

DataPreview preview_data(const Job& job, int64_t rows, const Environment& environment, Reporter& reporter,
                         DataPreview::Extent extent) {
  validate(job, JobUse::show_data);
  const ModelInputs inputs(job, environment, reporter);
  Job resolved = job;
  resolved.data.sequence_length = resolve_sequence_length(job, inputs.model(), reporter);
  const Samples samples(resolved, Samples::Part::train, inputs, environment, reporter);
  const Dataset& dataset = samples.dataset();

  DataPreview preview = {.documents = dataset.document_count(),
                         .tokens = dataset.token_count(),
                         .target_tokens = dataset.target_count(),
                         .sequences_per_epoch = samples.sequences_per_epoch()};
  for (int64_t index = 0; index < std::min(rows, preview.documents); ++index) {
    DataPreview::Row& row = preview.rows.emplace_back();
    row.size = dataset.document_size(index);
    const int64_t start = std::min(row.size.tokens, DataPreview::kStartTokens);
    row.document = dataset.document(index, extent == DataPreview::Extent::whole ? row.size.tokens : start);
    if (inputs.tokenizer() == nullptr) continue;
    for (const int32_t& id : std::span(row.document.input_ids).first(start))
      row.pieces.push_back(inputs.tokenizer()->decode({&id, 1}));
  }
  return preview;
}

}  // namespace strata
