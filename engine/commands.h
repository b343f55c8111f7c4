#pragma once

// What Strata can do with a job. Each throws an InputError for bad input, before any work is lost, and an
// Error for a later failure. With Environment::world, all ranks call train or evaluate; Ranks says how they
// fail.

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "engine/data_preview.h"
#include "engine/environment.h"
#include "engine/observer.h"
#include "job/job.h"

namespace strata::engine {

enum class Ending : uint8_t {
  finished,
  stopped,  // on request, with a checkpoint
};

// Trains, from the newest checkpoint if there is one, and fills the run folder.
Ending train(const Job& job, const Environment& environment, Observer& observer);

// The loss on data.eval of the job's model, untrained by this job, or of what checkpoint.resume names.
Evaluation evaluate(Job job, const Environment& environment, Reporter& reporter);

struct GenerateRequest {
  std::string model;   // a model folder, a run folder, a checkpoint or a Hub id
  std::string prompt;  // the user's message if the model has a chat template, else text to continue
  std::optional<std::string> system;
  Json::Object variables;  // for the template
  bool raw = false;        // do without it
  int64_t max_tokens = 100;
  double temperature = 0.8;  // 0: always the likeliest token
  int64_t top_k = 50;        // 0: no limit
  int64_t seed = 0;
  Auto<job::DeviceChoice> device;
  Auto<int64_t> threads;
  Auto<DType> precision;  // auto: as train.precision if the config names a 16-bit dtype, else fp32
};

// Passes the answer, or the prompt and its continuation, to `emit` piece by piece, in whole UTF-8 characters.
void generate(const GenerateRequest& request, const Environment& environment, Reporter& reporter,
              const std::function<void(std::string_view)>& emit);

// The first documents of each source of data.train, in file order and before packing. Needs no weights.
DataPreview preview_data(const Job& job, int64_t rows, const Environment& environment, Reporter& reporter,
                         DataPreview::Extent extent = DataPreview::Extent::start);

// Writes the documents of data.train, tokenized and whole, into a new HDF5 file. Needs no weights.
void prepare_data(const Job& job, const std::filesystem::path& out, const Environment& environment,
                  Reporter& reporter);

}  // namespace strata::engine
