#pragma once

// What Strata can do with a job. Each throws an InputError for bad input, before any work is lost, and an
// Error for a later failure. With Environment::world, all ranks call train or evaluate; Ranks says how they
// fail.

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "data/dataset.h"
#include "engine/environment.h"
#include "engine/job/job.h"
#include "engine/observer.h"

namespace strata {

// Trains, and fills the run folder.
void train(const Job& job, const Environment& environment, Observer& observer);

// The loss of the job's model, untrained by this job, on data.eval.
Evaluation evaluate(const Job& job, const Environment& environment, Reporter& reporter);

struct GenerateRequest {
  std::string model;  // a model folder, a run folder or a Hub id
  std::string prompt;
  int64_t max_tokens = 100;
  double temperature = 0.8;  // 0: always the likeliest token
  int64_t top_k = 50;        // 0: no limit
  int64_t seed = 0;
  Auto<DeviceChoice> device;
  Auto<int64_t> threads;
  Auto<DType> precision;  // auto: as train.precision if the config names a 16-bit dtype, else fp32
};

// Passes the continuation to `emit` piece by piece, in whole UTF-8 characters.
void generate(const GenerateRequest& request, const Environment& environment, Reporter& reporter,
              const std::function<void(std::string_view)>& emit);

struct DataPreview {
  static constexpr int64_t kStartTokens = 256;

  enum class Extent : uint8_t { start, whole };  // how much of each document to read

  struct Row {
    Document document;
    DocumentSize size;                // of the whole document
    std::vector<std::string> pieces;  // the bytes of each token of its start; empty without a tokenizer
  };
  std::vector<Row> rows;
  int64_t documents = 0;
  int64_t tokens = 0;
  int64_t target_tokens = 0;
  int64_t sequences_per_epoch = 0;
};

// The first documents of data.train, in file order and before packing. Needs no weights.
DataPreview preview_data(const Job& job, int64_t rows, const Environment& environment, Reporter& reporter,
                         DataPreview::Extent extent = DataPreview::Extent::start);

}  // namespace strata
