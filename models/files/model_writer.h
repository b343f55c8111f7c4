#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <vector>

#include "core/dtype.h"
#include "core/json.h"
#include "models/config_use.h"
#include "models/files/carried.h"

namespace strata::models {

// Fills `values` with elements [first, first + values.size()) of the parameter as it lies in memory.
using ReadParameter = std::function<void(const Parameter& parameter, int64_t first, std::span<float> values)>;

// Takes the next values in the file's order.
using EmitValues = std::function<void(std::span<const float> values)>;

constexpr int64_t kMostStreamedElements = int64_t{1} << 22;

// Passes on a whole parameter as files hold it, in bounded memory. Rows that are no longer than that limit
// come whole.
void stream_as_stored(const Parameter& parameter, const ReadParameter& read, const EmitValues& emit);

constexpr int64_t kShardBytes = 5'000'000'000;

struct ModelExport {
  Json config;  // written as exported_config spells it
  std::vector<Parameter> parameters;
  DType dtype = DType::f32;
  int64_t shard_bytes = kShardBytes;
  Carried carried;
  ConfigUse config_use;
};

// Several processes can write one model, each some of its files. The first has those with carried tensors, of
// which the others need to know only the sizes. The dtype is not f16, whose range no one of them could check.
struct Writer {
  int number = 0;
  int count = 1;
};
void write_weights(const std::filesystem::path& folder, const ModelExport& model, const ReadParameter& read,
                   Writer writer);
void write_configs(const std::filesystem::path& folder, const ModelExport& model);

// Writes both configs and safetensors weights into an existing folder, in bounded memory, and syncs them.
// A generation_config.json that is there is kept, and gains the config's eos_token_id.
// Returns the dtype written: the one asked for, or f32 if that was f16 and a weight lies beyond its range.
DType write_model(const std::filesystem::path& folder, ModelExport model, const ReadParameter& read);

// One safetensors file, with `prefix` before each name, and in the spelling and the experts' form of `form`.
void write_tensors(const std::filesystem::path& path, const std::vector<Parameter>& parameters, DType dtype,
                   const ReadParameter& read, std::string_view prefix = {}, const Carried& form = {});

// One safetensors file.
void write_carried(const std::filesystem::path& path, const Carried& carried);

}  // namespace strata::models
