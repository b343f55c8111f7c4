#include "models/files/model_writer.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "core/error.h"
#include "core/file.h"
#include "models/files/expert_layout.h"
#include "models/files/exported_config.h"
#include "models/files/safetensors.h"
#include "models/files/transpose.h"
#include "models/files/weight_files.h"

namespace strata::models {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kElementsPerWrite = int64_t{1} << 18;

struct ExpertPart {
  const Parameter* parameter = nullptr;
  StoredPart place;
};

// A tensor to write, which is one of the three.
struct Entry {
  StoredTensor stored;
  const Parameter* parameter = nullptr;
  const CarriedTensor* carried = nullptr;
  std::vector<ExpertPart> parts;
};

using Shard = std::span<const Entry>;

std::vector<Entry> list_entries(const std::vector<Parameter>& parameters, DType dtype, const Carried& carried,
                                std::string_view prefix = {}) {
  const ExpertLayout layout(parameters);
  std::vector<Entry> entries;
  std::map<std::string, size_t> with_parts;  // by StoredPart::tensor
  for (const Parameter& parameter : parameters) {
    const DType own = parameter.is_stored_in_fp32 ? DType::f32 : dtype;
    const auto stored = [&](const std::string& plain, const std::vector<int64_t>& shape) {
      const std::string name = std::string(prefix) + carried.spelling.spell(plain);
      return StoredTensor{
          .name = parameter.is_adapter ? name : name_in_files(name, carried.experts),
          .type = safetensors_type_of(own),
          .shape = shape,
          .bytes = std::reduce(shape.begin(), shape.end(), size_of(own), std::multiplies<int64_t>())};
    };
    const std::vector<StoredPart> parts = layout.parts_of(parameter, carried.experts);
    if (parts.empty()) entries.push_back({stored(parameter.name, parameter.stored_shape()), &parameter});
    for (const StoredPart& part : parts) {
      const auto [entry, is_new] = with_parts.emplace(part.tensor, entries.size());
      if (is_new) entries.push_back({stored(part.tensor, part.shape)});
      entries[entry->second].parts.push_back({&parameter, part});
    }
  }
  for (Entry& entry : entries)
    std::ranges::sort(entry.parts, {}, [](const ExpertPart& part) { return part.place.first; });
  for (const CarriedTensor& tensor : carried.tensors) entries.push_back({tensor.stored, nullptr, &tensor});
  return entries;
}

// A checkpoint may hold a wide table in many bands of columns, and reads a whole block for a row of any.
void stream_rows(const Parameter& parameter, Range rows, const ReadParameter& read, const EmitValues& emit) {
  const int64_t length = parameter.row_length(), end = rows.end() * length;
  int64_t step = std::clamp(512 * length, kElementsPerWrite, kMostStreamedElements);
  if (step > length) step -= step % length;
  std::vector<float> chunk;
  for (int64_t first = rows.first * length; first < end; first += step) {
    chunk.resize(std::min(step, end - first));
    read(parameter, first, chunk);
    emit(chunk);
  }
}

// The parts of a block follow each other, and it is emitted after the last.
void stream_parts(std::span<const ExpertPart> parts, const ReadParameter& read, const EmitValues& emit) {
  std::vector<float> block;
  for (size_t i = 0; i < parts.size(); ++i) {
    const Parameter& parameter = *parts[i].parameter;
    const StoredPart& place = parts[i].place;
    if (place.block.empty()) {
      stream_rows(parameter, place.rows, read, emit);
      continue;
    }
    block.resize(place.block.count);
    int64_t done = 0;
    stream_rows(parameter, place.rows, read, [&](std::span<const float> values) {
      place.for_each_element(
          {done, std::ssize(values)}, parameter.row_length(),
          [&](int64_t own, int64_t stored) { block[stored - place.block.first] = values[own - done]; });
      done += std::ssize(values);
    });
    if (i + 1 == parts.size() || parts[i + 1].place.block != place.block) emit(block);
  }
}

void write_values(const Entry& entry, DType dtype, const ReadParameter& read, File& file) {
  std::vector<uint16_t> halves;
  const EmitValues write = [&](std::span<const float> values) {
    const int64_t bytes = std::ssize(values) * size_of(dtype);
    if (dtype == DType::f32) return file.write(values.data(), bytes);
    halves.resize(values.size());
    encode_floats(values.data(), dtype, std::ssize(values), halves.data());
    file.write(halves.data(), bytes);
  };
  if (entry.parameter == nullptr) return stream_parts(entry.parts, read, write);
  stream_as_stored(*entry.parameter, read, write);
}

// Readers map the data and the format allows no gaps, so wider elements come first to keep all aligned.
void write_shard(const fs::path& path, Shard shard, const ReadParameter& read) {
  std::vector<Entry> entries(shard.begin(), shard.end());
  std::ranges::stable_sort(entries, std::greater(), [](const Entry& entry) {
    int64_t element_bytes = entry.stored.bytes;
    for (const int64_t extent : entry.stored.shape) element_bytes /= std::max<int64_t>(extent, 1);
    return entry.stored.bytes == 0 ? INT64_MAX : element_bytes;
  });
  std::vector<StoredTensor> tensors;
  std::ranges::transform(entries, std::back_inserter(tensors), &Entry::stored);
  File file = File::create(path);
  file.write(make_safetensors_header(tensors));
  for (const Entry& entry : entries) {
    entry.carried != nullptr ? copy_bytes(*entry.carried, entry.stored.bytes, file)
                             : write_values(entry, float_dtype_of(entry.stored.type).value(), read, file);
  }
  file.sync();
}

// A band of the file's rows is a band of columns in memory, so each band takes a pass over the matrix.
void stream_transposed(const Parameter& parameter, const ReadParameter& read, const EmitValues& emit) {
  const int64_t rows = parameter.shape[0], columns = parameter.shape[1];
  const int64_t band_columns = std::clamp<int64_t>(kMostStreamedElements / rows, 1, columns);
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
std::vector<Shard> split_into_shards(Shard entries, int64_t limit_bytes) {
  std::vector<Shard> shards;
  size_t first = 0;
  int64_t filled = 0;
  for (size_t i = 0; i < entries.size(); ++i) {
    const int64_t bytes = entries[i].stored.bytes;
    if (i > first && filled + bytes > limit_bytes) {
      shards.push_back(entries.subspan(first, i - first));
      first = i;
      filled = 0;
    }
    filled += bytes;
  }
  shards.push_back(entries.subspan(first));
  return shards;
}

}  // namespace

void write_weights(const fs::path& folder, const ModelExport& model, const ReadParameter& read,
                   Writer writer) {
  const std::vector<Entry> entries = list_entries(model.parameters, model.dtype, model.carried);
  const std::vector<Shard> shards = split_into_shards(entries, model.shard_bytes);
  if (shards.size() == 1) {
    if (writer.number == 0) write_shard(folder / kWeightsName, shards[0], read);
    return;
  }
  // Neighbouring writers may share a host, so they are taken far apart.
  const int64_t writers = std::min<int64_t>(writer.count, std::ssize(shards));
  const auto writer_of = [&](size_t shard) {
    return shards[shard].back().carried != nullptr
               ? 0
               : static_cast<int64_t>(shard) % writers * writer.count / writers;
  };
  Json::Object weight_map;
  int64_t total_bytes = 0;
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string name = fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, shards.size());
    if (writer_of(i) == writer.number) write_shard(folder / name, shards[i], read);
    for (const Entry& entry : shards[i]) {
      weight_map.emplace_back(entry.stored.name, name);
      total_bytes += entry.stored.bytes;
    }
  }
  const Json index = Json::Object{{"metadata", Json::Object{{"total_size", total_bytes}}},
                                  {"weight_map", std::move(weight_map)}};
  if (writer.number == 0) write_file_atomically(folder / kIndexName, index.dump(2) + "\n");
}

void stream_as_stored(const Parameter& parameter, const ReadParameter& read, const EmitValues& emit) {
  if (parameter.stored_transposed) return stream_transposed(parameter, read, emit);
  stream_rows(parameter, {0, parameter.shape[0]}, read, emit);
}

void write_tensors(const fs::path& path, const std::vector<Parameter>& parameters, DType dtype,
                   const ReadParameter& read, std::string_view prefix, const Carried& form) {
  write_shard(path, list_entries(parameters, dtype, form, prefix), read);
}

void write_carried(const fs::path& path, const Carried& carried) {
  write_shard(path, list_entries({}, DType::f32, carried), {});
}

void write_configs(const fs::path& folder, const ModelExport& model) {
  const Json config = exported_config(model.config, model.config_use, model.dtype);
  write_file_atomically(folder / "config.json", config.dump(2) + "\n");
  const Json generation = exported_generation_config(config, folder, /*keeps_token_ids=*/true);
  write_file_atomically(folder / "generation_config.json", generation.dump(2) + "\n");
}

DType write_model(const fs::path& folder, ModelExport model, const ReadParameter& read) {
  if (model.dtype == DType::f16 && !fits_f16(model.parameters, read)) model.dtype = DType::f32;
  // An earlier export in the other form would hide this one, or be mistaken for it.
  std::error_code ignored;
  fs::remove(folder / kWeightsName, ignored);
  fs::remove(folder / kIndexName, ignored);
  write_weights(folder, model, read, {});
  write_configs(folder, model);
  return model.dtype;
}

}  // namespace strata::models
