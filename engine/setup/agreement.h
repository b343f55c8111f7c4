#pragma once

// Ranks that differ in what they run would hang, or train on in silence to a wrong result. All ranks call
// each of these, and all get an InputError that names the hosts.

#include "core/ranks.h"
#include "engine/setup/samples.h"

namespace strata::engine {

// The program, and every key but those that describe a rank's own hardware.
void agree_on_job(Ranks& ranks, const Job& job);

void agree_on_model(Ranks& ranks, const Model& model);

// Checkpoints record these two, so they must stay as they are. The second is of the start of each tensor.
std::string short_digest(std::string_view bytes);
std::string sample_digest(const Model& model, const InitialWeights& weights);

// By sample_digest.
void agree_on_weights(Ranks& ranks, const Model& model, const InitialWeights& weights);

void agree_on_data(Ranks& ranks, std::string_view key, const Samples& samples);

// The first rank has made the folder.
void agree_on_folder(Ranks& ranks, const Job& job);

}  // namespace strata::engine
