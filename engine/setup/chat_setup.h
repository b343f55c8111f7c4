#pragma once

// What it takes for a model that is tuned on conversations to be served as it was trained.

#include "engine/setup/samples.h"

namespace strata::engine {

// Gives the tokenizer the template that the data was prepared with, or else, for a base model, a plain one.
void settle_chat_template(const Job& job, job::JobUse use, ModelInputs& inputs, Datasets& datasets,
                          Reporter& reporter);

// Refuses a template with which the model would not learn to stop, or would miss a part of its answers.
void check_chat_template(const Job& job, Datasets& datasets);

// The added tokens that end most answers of a source. Rows that come as ids show them in no other way.
std::vector<int32_t> find_answer_ends(const data::Tokenizer& tokenizer, Datasets& datasets);

}  // namespace strata::engine
