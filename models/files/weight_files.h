#pragma once

// The weight files of a Hugging Face folder: one safetensors file, or an index and its shards.

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "core/file.h"
#include "core/reporter.h"
#include "models/files/safetensors.h"

namespace strata::models {

constexpr char kWeightsName[] = "model.safetensors";
constexpr char kIndexName[] = "model.safetensors.index.json";

// Shard file name -> the names of its tensors. A shard name is always that of a file beside the index.
using ShardIndex = std::map<std::string, std::vector<std::string>>;

ShardIndex read_shard_index(const std::filesystem::path& path);

struct WeightFile {
  File file;
  std::vector<StoredTensor> tensors;
};

WeightFile open_weight_file(const std::filesystem::path& path);

// Checks each header, and that the index and the shards agree. No tensor name appears twice in the result.
std::vector<WeightFile> open_weight_files(const std::filesystem::path& folder, Reporter& reporter);

}  // namespace strata::models
