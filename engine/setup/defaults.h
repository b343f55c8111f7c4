#pragma once

// The keys whose `auto` follows from the job and its data: the template, the sequence length, the batch, the
// rate, and the tokens whose rows LoRA trains.

#include "core/ranks.h"
#include "engine/setup/samples.h"

namespace strata::engine {

// What `auto` comes to where no data is read, as in planning.
inline constexpr int64_t kUsualBatch = 32;

// A job that has those keys and its date settled, with the datasets that it took to settle them.
struct SettledJob {
  // All ranks. A run that goes on from a checkpoint keeps that one's values. Reports each choice with its
  // reason, and opens only the datasets that a choice depends on. Keeps references to `inputs`, `environment`
  // and `ranks`.
  SettledJob(const Job& asked, job::JobUse use, ModelInputs& inputs, const Environment& environment,
             Ranks& ranks, const checkpoint::Manifest* checkpoint = nullptr);

  // All ranks. `phase` is the job, or the job in one of its phases.
  std::unique_ptr<Samples> open_samples(const Job& phase, Ranks& ranks);
  std::vector<HeldOutSet> open_held_out(const Job& phase, Ranks& ranks);

  Job job;
  Datasets datasets;
};

void describe(const std::vector<HeldOutSet>& sets, Reporter& reporter);

// All ranks. Settles model.lora.train_tokens, and gives the model of `inputs` those rows to train. For `auto`
// it reads the data and the base's tables, unless the run goes on from `earlier`, whose tokens it keeps.
void settle_train_tokens(const Job& job, ModelInputs& inputs, const checkpoint::Manifest* earlier,
                         Datasets& datasets, Ranks& ranks);

// These three see that a model that is tuned on conversations can be served as it was trained.

// Gives the tokenizer the template that the data was prepared with, or else, for a base model, a plain one.
void settle_chat_template(const Job& job, job::JobUse use, ModelInputs& inputs, Datasets& datasets,
                          Reporter& reporter);

// Refuses a template with which the model would not learn to stop, or would miss a part of its answers.
void check_chat_template(const Job& job, Datasets& datasets);

// The added tokens that end most answers of a source. Rows that come as ids show them in no other way.
std::vector<int32_t> find_answer_ends(const data::Tokenizer& tokenizer, Datasets& datasets);

}  // namespace strata::engine
