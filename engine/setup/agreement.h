#pragma once

// Ranks that differ in what they run would hang, or train on in silence to a wrong result. All ranks call
// each of these, and all get an InputError that names the hosts.

#include <filesystem>

#include "core/ranks.h"
#include "engine/setup/samples.h"

namespace strata::engine {

// The program, and every key but those that describe a rank's own hardware.
void agree_on_job(Ranks& ranks, const Job& job);

void agree_on_model(Ranks& ranks, const Model& model);

// Of the start of each tensor. Checkpoints record it, so it must stay as it is.
std::string sample_digest(const Model& model, const InitialWeights& weights);

// By that digest.
void agree_on_weights(Ranks& ranks, const Model& model, const InitialWeights& weights);

void agree_on_data(Ranks& ranks, std::string_view key, const Samples& samples);

// The first rank has made the folder.
void agree_on_folder(Ranks& ranks, const Job& job);

}  // namespace strata::engine
