#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "data/sampler.h"

namespace strata::engine {

// What data.train gives to training.
struct DataPreview {
  static constexpr int64_t kStartTokens = 256;  // a conversation's start is all that fits a sequence

  enum class Extent : uint8_t { start, whole };  // how much of each document to read

  struct Row {
    int64_t number = 0;  // in its source, from 1
    data::Selection::Fate fate = data::Selection::Fate::kept;
    data::Document document;  // what is left of it; of a dropped one, the start
    int64_t tokens = 0;       // before truncation
    int64_t kept_tokens = 0;
    int64_t targets = 0;
    std::vector<std::string> pieces;  // the bytes of each token of its start; empty without a tokenizer
  };

  struct Lengths {  // before truncation
    int64_t shortest = 0;
    int64_t median = 0;
    int64_t percentile_95 = 0;
    int64_t longest = 0;
  };

  struct Source {
    std::string path;
    double share = 1;  // of the sequences
    std::vector<Row> rows;
    int64_t documents = 0;  // in its files
    int64_t held_out = 0;   // whole ones
    int64_t sequences = 0;
    data::EpochCounts epoch;
    Lengths lengths;
    data::RowTally tally;
    std::vector<int64_t> first_truncated;  // the numbers of a few
    std::vector<int64_t> first_dropped;
  };

  std::vector<Source> sources;
  int64_t sequence_length = 0;
};

}  // namespace strata::engine
