#pragma once

#include "job/job.h"
#include "models/model.h"

namespace strata::engine {

// `model` with the job's model.freeze and model.lora applied. `stored` is the adapter that model.lora.from
// names, if it does. A pattern or target that matches nothing is an InputError, as is a job that leaves
// nothing to train.
Model apply_tuning(const Job& job, const models::Lora* stored, Model model);

// A pattern of optimizer.no_decay that matches no tensor of the tuned model is an InputError.
void check_no_decay(const Job& job, const Model& model);

// A tuned model with the job's model.quantize applied. `stored` is what its files hold. A model that is
// only run needs no frozen tensors for that.
Model apply_quantization(const Job& job, std::optional<models::QuantizedModules> stored, bool adapter_had_nf4,
                         bool trains, Model model);

// The embedding and an untied head, unless model.freeze names them.
std::vector<std::string> token_tables(const Model& model);

// A model with adapters, in which each of those tables also trains the rows of `ids`.
Model with_trained_tokens(const Model& model, const std::vector<int32_t>& ids);

// "106.2M are in NF4, at 4.15 bits each", or nothing.
std::string describe_quantization(const Model& model);

// "LoRA of rank 16 on 210 modules trains 4.9M", or nothing where every weight is trained.
std::string describe_tuning(const Model& model);

}  // namespace strata::engine
