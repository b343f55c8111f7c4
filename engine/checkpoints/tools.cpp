#include "engine/checkpoints/tools.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "checkpoint/folder.h"
#include "checkpoint/reader.h"
#include "engine/folder/run_record.h"
#include "models/files/safetensors.h"

namespace strata::engine {
namespace {

namespace fs = std::filesystem;
using checkpoint::Level;
using checkpoint::Manifest;
using checkpoint::SavedTensor;

constexpr int64_t kChunkElements = int64_t{4} << 20;

// Sets `values` to the chunk of the tensor that starts at `first`.
void read_chunk(checkpoint::Reader& reader, const SavedTensor& tensor, int64_t first,
                std::vector<float>& values) {
  values.resize(std::min(kChunkElements, tensor.elements() - first));
  reader.read(tensor, first, values);
}

ListedCheckpoint describe(const fs::path& path, Level level, int64_t step) {
  ListedCheckpoint listed = {path, level, step};
  try {
    checkpoint::Reader reader(real_file_system(), path);
    const Manifest& manifest = reader.manifest();
    listed = {path, level, manifest.progress.step, manifest.bytes(), manifest.unix_seconds};
    // A host has only some ranks' files.
    for (const checkpoint::StoredFile& file : manifest.files) {
      if (level == Level::run && real_file_system().open(path / file.name)->size() != reader.bytes_of(file))
        throw InputError("{}: the file has the wrong size.", (path / file.name).string());
    }
  } catch (const Error& error) {
    listed.fault = error.what();
  }
  return listed;
}

// Sums are taken around the first value, so that a large mean does not swamp the deviation.
Inspection::Statistics statistics_of(checkpoint::Reader& reader, const SavedTensor& tensor) {
  float least = INFINITY, greatest = -INFINITY;
  double centre = 0, sum = 0, squares = 0;
  int64_t finite = 0;
  std::vector<float> values;
  for (int64_t done = 0; done < tensor.elements(); done += kChunkElements) {
    read_chunk(reader, tensor, done, values);
    for (const float value : values) {
      if (!std::isfinite(value)) continue;
      if (finite++ == 0) centre = value;
      least = std::min(least, value);
      greatest = std::max(greatest, value);
      sum += value - centre;
      squares += (value - centre) * (value - centre);
    }
  }
  if (finite == 0) return {NAN, NAN, NAN, NAN, tensor.elements()};
  const auto count = static_cast<double>(finite);
  return {least, greatest, centre + sum / count,
          std::sqrt(std::max(squares - sum * sum / count, 0.0) / count), tensor.elements() - finite};
}

Comparison::Tensor compare(checkpoint::Reader& first, const SavedTensor& tensor, checkpoint::Reader& second,
                           const SavedTensor* other) {
  if (other == nullptr) return {tensor.name, tensor.kind, "only in the first"};
  if (other->shape != tensor.shape) {
    return {tensor.name, tensor.kind,
            fmt::format("shapes {} and {}", models::format_shape(exported_shape(tensor)),
                        models::format_shape(exported_shape(*other)))};
  }

  Comparison::Tensor result = {tensor.name, tensor.kind};
  std::vector<float> a, b;
  for (int64_t done = 0; done < tensor.elements(); done += kChunkElements) {
    read_chunk(first, tensor, done, a);
    read_chunk(second, *other, done, b);
    for (size_t i = 0; i < a.size(); ++i) {
      if (std::bit_cast<uint32_t>(a[i]) == std::bit_cast<uint32_t>(b[i])) continue;
      ++result.elements;
      if (const double gap = std::abs(double{a[i]} - b[i]); std::isfinite(gap))
        result.greatest = std::max(result.greatest, gap);
    }
  }
  return result;
}

}  // namespace

std::vector<std::pair<std::string, int64_t>> counts_of(const checkpoint::Progress& progress) {
  return {{"step", progress.step},
          {"updates", progress.updates},
          {"sequences", progress.sequences},
          {"data_position", progress.data_position}};
}

std::vector<int64_t> exported_shape(const SavedTensor& tensor) {
  return tensor.exported_transposed ? std::vector{tensor.shape[1], tensor.shape[0]} : tensor.shape;
}

std::vector<ListedCheckpoint> list_checkpoints(const fs::path& run, const Environment& environment) {
  FileSystem& files = real_file_system();
  const std::optional<RunRecord> record = RunRecord::of(run);
  if (!record) checkpoint::newest_at(files, run);
  std::vector<ListedCheckpoint> all;
  for (const fs::path& path : checkpoint::checkpoints_at(files, run))
    all.push_back(describe(path, Level::run, checkpoint::step_of(path.filename().native()).value_or(0)));
  if (record) {
    const checkpoint::Storage storage = {.run_folder = fs::canonical(run),
                                         .run_id = record->id,
                                         .memory_root = environment.shared_memory_folder,
                                         .former_local_roots = record->local_paths,
                                         .starts = record->starts};
    for (const Level level : {Level::local, Level::memory}) {
      for (const fs::path& shelf : storage.shelves(level)) {
        for (const int64_t step : checkpoint::list_steps(files, shelf)) {
          const fs::path path = shelf / checkpoint::name_of_step(step);
          if (!storage.is_abandoned(path)) all.push_back(describe(path, level, step));
        }
      }
    }
  }
  std::stable_sort(all.begin(), all.end(), [](const auto& a, const auto& b) { return a.step < b.step; });
  return all;
}

Inspection inspect_checkpoint(const fs::path& path) {
  Inspection inspection = {checkpoint::newest_at(real_file_system(), path)};
  checkpoint::Reader reader(real_file_system(), inspection.path);
  inspection.manifest = reader.manifest();
  for (const SavedTensor& tensor : reader.manifest().tensors)
    inspection.statistics.push_back(statistics_of(reader, tensor));
  return inspection;
}

Verification verify_checkpoint(const fs::path& path) {
  Verification result = {checkpoint::newest_at(real_file_system(), path)};
  const auto attempt = [&](const std::function<void()>& work) {
    try {
      work();
    } catch (const checkpoint::NewerFormat&) {
      throw;
    } catch (const Error& error) {
      result.faults.emplace_back(error.what());
    }
  };
  attempt([&] {
    checkpoint::Reader reader(real_file_system(), result.path);
    result.files = std::ssize(reader.manifest().files);
    result.bytes = reader.manifest().bytes();
    for (const checkpoint::StoredFile& file : reader.manifest().files) attempt([&] { reader.verify(file); });
  });
  return result;
}

Comparison compare_checkpoints(const fs::path& first, const fs::path& second) {
  FileSystem& files = real_file_system();
  Comparison result = {checkpoint::newest_at(files, first), checkpoint::newest_at(files, second)};
  checkpoint::Reader ours(files, result.first), theirs(files, result.second);
  const Manifest &a = ours.manifest(), &b = theirs.manifest();
  const checkpoint::TensorIndex in_a(a), in_b(b);
  for (const SavedTensor& tensor : a.tensors) {
    Comparison::Tensor difference = compare(ours, tensor, theirs, in_b.find(tensor.name, tensor.kind));
    if (difference.elements > 0 || !difference.mismatch.empty())
      result.tensors.push_back(std::move(difference));
  }
  for (const SavedTensor& tensor : b.tensors) {
    if (in_a.find(tensor.name, tensor.kind) == nullptr)
      result.tensors.push_back({tensor.name, tensor.kind, "only in the second"});
  }
  const auto ours_done = counts_of(a.progress), theirs_done = counts_of(b.progress);
  for (size_t i = 0; i < ours_done.size(); ++i) {
    const auto& [name, count] = ours_done[i];
    if (count != theirs_done[i].second)
      result.progress.push_back({name, std::to_string(count), std::to_string(theirs_done[i].second)});
  }
  for (const checkpoint::SavedSetting& setting : a.settings) {
    const checkpoint::SavedSetting* other = b.find_setting(setting.key);
    if (other != nullptr && other->value != setting.value)
      result.settings.push_back({setting.key, setting.value, other->value});
  }
  return result;
}

}  // namespace strata::engine
