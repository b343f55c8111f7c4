#include "models/files/model_writer.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/file.h"
#include "models/files/exported_config.h"
#include "models/files/safetensors.h"
#include "models/files/transpose.h"
#include "models/files/weight_files.h"

namespace strata::models {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kElementsPerWrite = int64_t{1} << 18;
constexpr int64_t kBandElements = int64_t{1} << 22;

using Shard = std::span<const Parameter>;

// A band of the file's rows is a band of columns in memory, so each band takes a pass over the matrix.
void stream_transposed(const Parameter& parameter, const ReadParameter& read, const EmitValues& emit) {
  const int64_t rows = parameter.shape[0], columns = parameter.shape[1];
  const int64_t band_columns = std::clamp<int64_t>(kBandElements / rows, 1, columns);
  const int64_t chunk_rows = std::clamp<int64_t>(kElementsPerWrite / columns, 1, rows);
  std::vector<float> band(band_columns * rows), chunk(chunk_rows * columns);
  for (int64_t left = 0; left < columns; left += band_columns) {
    const int64_t width = std::min(band_columns, columns - left);
    for (int64_t top = 0; top < rows; top += chunk_rows) {
      const int64_t height = std::min(chunk_rows, rows - top);
      read(parameter, top * columns, std::span(chunk).first(height * columns));
      transpose(chunk.data() + left, columns, height, width, band.data() + top, rows);
    }
    emit(std::span(band).first(width * rows));
  }
}

bool fits_f16(const std::vector<Parameter>& parameters, const ReadParameter& read) {
  constexpr float kRoundsToInfinity = 65520;
  bool fits = true;
  for (const Parameter& parameter : parameters) {
    stream_as_stored(parameter, read, [&](std::span<const float> values) {
      for (const float value : values) fits &= !(std::fabs(value) >= kRoundsToInfinity);
    });
  }
  return fits;
}

// A tensor is never split, so one that exceeds the limit has a shard of its own.
std::vector<Shard> split_into_shards(Shard parameters, DType dtype, int64_t limit_bytes) {
  std::vector<Shard> shards;
  size_t first = 0;
  int64_t filled = 0;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const int64_t bytes = parameters[i].elements() * size_of(dtype);
    if (i > first && filled + bytes > limit_bytes) {
      shards.push_back(parameters.subspan(first, i - first));
      first = i;
      filled = 0;
    }
    filled += bytes;
  }
  shards.push_back(parameters.subspan(first));
  return shards;
}

void write_weights(const fs::path& folder, const ModelExport& model, DType dtype, const ReadParameter& read) {
  // An earlier export in the other form would hide this one, or be mistaken for it.
  std::error_code ignored;
  fs::remove(folder / kWeightsName, ignored);
  fs::remove(folder / kIndexName, ignored);

  const std::vector<Shard> shards = split_into_shards(model.parameters, dtype, model.shard_bytes);
  if (shards.size() == 1) return write_tensors(folder / kWeightsName, shards[0], dtype, read);
  Json::Object weight_map;
  int64_t total_bytes = 0;
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string name = fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, shards.size());
    write_tensors(folder / name, shards[i], dtype, read);
    for (const Parameter& parameter : shards[i]) {
      weight_map.emplace_back(parameter.name, name);
      total_bytes += parameter.elements() * size_of(dtype);
    }
  }
  const Json index = Json::Object{{"metadata", Json::Object{{"total_size", total_bytes}}},
                                  {"weight_map", std::move(weight_map)}};
  write_file_atomically(folder / kIndexName, index.dump(2) + "\n");
}

}  // namespace

void stream_as_stored(const Parameter& parameter, const ReadParameter& read, const EmitValues& emit) {
  if (parameter.stored_transposed) return stream_transposed(parameter, read, emit);
  std::vector<float> chunk;
  for (int64_t first = 0; first < parameter.elements(); first += kElementsPerWrite) {
    chunk.resize(std::min(kElementsPerWrite, parameter.elements() - first));
    read(parameter, first, chunk);
    emit(chunk);
  }
}

void write_tensors(const fs::path& path, std::span<const Parameter> parameters, DType dtype,
                   const ReadParameter& read, std::string_view prefix) {
  std::vector<StoredTensor> tensors;
  for (const Parameter& parameter : parameters) {
    tensors.push_back({.name = std::string(prefix) + parameter.name,
                       .type = safetensors_type_of(dtype),
                       .shape = parameter.shape,
                       .bytes = parameter.elements() * size_of(dtype)});
    if (parameter.stored_transposed) std::swap(tensors.back().shape[0], tensors.back().shape[1]);
  }
  File file = File::create(path);
  file.write(make_safetensors_header(tensors));
  std::vector<uint16_t> halves;
  for (const Parameter& parameter : parameters) {
    stream_as_stored(parameter, read, [&](std::span<const float> values) {
      const int64_t bytes = std::ssize(values) * size_of(dtype);
      if (dtype == DType::f32) return file.write(values.data(), bytes);
      halves.resize(values.size());
      encode_floats(values.data(), dtype, std::ssize(values), halves.data());
      file.write(halves.data(), bytes);
    });
  }
  file.sync();
}

DType write_model(const fs::path& folder, const ModelExport& model, const ReadParameter& read) {
  const bool overflows = model.dtype == DType::f16 && !fits_f16(model.parameters, read);
  const DType dtype = overflows ? DType::f32 : model.dtype;
  write_weights(folder, model, dtype, read);
  const Json config = exported_config(model.config, dtype);
  write_file_atomically(folder / "config.json", config.dump(2) + "\n");
  const Json generation = exported_generation_config(config, folder, /*keeps_token_ids=*/true);
  write_file_atomically(folder / "generation_config.json", generation.dump(2) + "\n");
  return dtype;
}

}  // namespace strata::models
